"""Nemotron-H: each layer is one of Mamba2, attention without rotation, an ungated MLP and ungated experts."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from sennit.checkpoint import Config, TensorSource
from sennit.errors import CheckpointError
from sennit.layers.attention import Attention, Heads
from sennit.layers.block import Branch, Layer, Stage, zeros_like
from sennit.layers.experts import ExpertMlps, RoutedExperts, Routing, router
from sennit.layers.linear import Linear, Residual
from sennit.layers.mlp import Mlp, read_activation
from sennit.layers.recurrent import Mamba2, StateShape, read_step_limits
from sennit.models.decoder import Decoder
from sennit.models.names import Named, split_time_steps
from sennit.program.buffers import Buffer
from sennit.program.formats import Activation
from sennit.program.recorder import Recorder
from sennit.weights.scope import Scope

# Each kind of layer has a letter in `hybrid_override_pattern`.
_LETTERS = {
    "linear_attention": "M",
    "mamba": "M",
    "full_attention": "*",
    "attention": "*",
    "moe": "E",
    "mlp": "-",
}


def _read_pattern(config: Config) -> str:
    kinds = config.items("layers_block_type", "layer_types", default=None)
    pattern = (
        "".join(_LETTERS.get(str(kind), "?") for kind in kinds)
        if kinds
        else config.text("hybrid_override_pattern")
    )
    if not pattern or set(pattern).difference(_LETTERS.values()):
        key, expected = ("layers_block_type", _LETTERS) if kinds else ("hybrid_override_pattern", "M*E-")
        raise CheckpointError(f"{key} is {kinds or pattern!r:.80}; expected entries from {list(expected)}")
    return pattern


class LatentExperts:
    """The router and the shared expert read the layer's input. The others may work in a narrower space."""

    def __init__(self, scope: Scope, config: Config, activation: Activation) -> None:
        hidden, routing = config.integer("hidden_size"), Routing.biased_sigmoid(config)
        latent, bias = config.integer("moe_latent_size", default=None), config.flag("mlp_bias", default=False)
        self.entry = router(scope, hidden, {"gate": routing.experts})
        width = config.integer("moe_intermediate_size")
        mlps = ExpertMlps(
            scope / "experts", routing.experts, latent or hidden, width, activation, gated=False
        )
        self._routed = RoutedExperts(scope, routing, mlps)
        shared_width = config.integer("moe_shared_expert_intermediate_size")
        self._shared = Mlp.plain(scope / "shared_experts", hidden, shared_width, activation, bias=bias)
        self._projections = None
        if latent:
            self._projections = (
                Linear.fused(scope, hidden, {"fc1_latent_proj": latent}, bias=bias),
                Linear.fused(scope, latent, {"fc2_latent_proj": hidden}, bias=bias),
            )

    def __call__(self, recorder: Recorder, x: Buffer, residual: Residual) -> None:
        logits = self.entry(recorder, x)
        if self._projections is None:
            self._routed(recorder, logits, x, residual)
        else:
            narrow, widen = self._projections
            latent = narrow(recorder, x)
            result = zeros_like(recorder, latent)
            self._routed(recorder, logits, latent, Residual(result))
            widen.add_to(recorder, result, residual)
        self._shared(recorder, x, residual)


class NemotronH(Decoder):
    defaults: ClassVar[Mapping[str, Any]] = {"max_position_embeddings": 4096, "num_key_value_heads": 8}
    renamed: ClassVar[Mapping[str, str]] = {
        ".backbone.": ".",
        ".embeddings.": ".embed_tokens.",
        ".norm_f.": ".norm.",
    }

    def __init__(self, config: Config, max_model_len: int | None) -> None:
        self.pattern = _read_pattern(config)
        head_dim = config.integer("head_dim", "attention_head_dim", default=128)
        super().__init__(
            Config({**config.raw, "num_hidden_layers": len(self.pattern), "head_dim": head_dim}),
            max_model_len,
        )
        self.require_settings({"sliding_window": None, "attention_bias": False})
        self.epsilon = config.positive("layer_norm_epsilon", default=1e-5)
        self.activation = read_activation(config, "mlp_hidden_act", "relu2")

    def block(self, scope: Scope, index: int) -> Sequence[Stage]:
        return [Branch(self.norm(scope / "norm"), self.mixer(scope / "mixer", self.pattern[index]))]

    def mixer(self, scope: Scope, letter: str) -> Layer:
        config = self.config
        if letter == "*":
            return Attention(scope, Heads.from_config(config), None)
        if letter == "E":
            return LatentExperts(scope, config, self.activation)
        if letter == "-":
            width, bias = config.integer("intermediate_size"), config.flag("mlp_bias", default=False)
            return Mlp.plain(scope, self.hidden_size, width, self.activation, bias=bias)
        shape = StateShape(
            hidden=self.hidden_size,
            key_heads=config.integer("mamba_n_groups", "n_groups", default=8),
            heads=config.integer("mamba_num_heads"),
            key_dim=config.integer("ssm_state_size", default=128),
            value_dim=config.integer("mamba_head_dim", default=64),
            taps=config.integer("mamba_d_conv", "conv_kernel", default=4),
            activation=read_activation(config, "mamba_hidden_act", "silu"),
            epsilon=self.epsilon,
        )
        return Mamba2(
            scope,
            shape,
            read_step_limits(config, "mamba_dt_limit", "time_step_limit"),
            bias=config.flag("use_bias", default=False),
            conv_bias=config.flag("mamba_conv_bias", "use_conv_bias", default=True),
        )

    def rename(self, name: str, source: TensorSource) -> Named:
        if ".mixer.in_proj." in name:
            yield from split_time_steps(name, source, self.config.integer("mamba_num_heads"))
        else:
            yield from super().rename(name, source)
