"""Tiny drafters of each kind, their references in transformers, and a way to steer their guesses."""

import functools
import itertools
import json
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.support import engine
from tests.support.checkpoints import checkpoint, copy_checkpoint, edit_weights, randomize, reference, save
from tests.support.families import COMMON, FAMILIES, VOCAB_SIZE

_SCRATCH = tempfile.TemporaryDirectory(prefix="sennit-drafters-")  # removed at exit
_QWEN_NAMES = {
    "enorm.": "pre_fc_norm_embedding.",
    "hnorm.": "pre_fc_norm_hidden.",
    "eh_proj.": "fc.",
    "mtp_block.": "layers.0.",
    "post_norm.": "norm.",
}
_GLM_NAMES = {"mtp_block.": "", "post_norm.": "shared_head.norm."}


class Pair(NamedTuple):
    """A model and its drafter. `logits(tokens, draft)` are the reference's for the token after both."""

    model: Path
    drafter: Path | None
    logits: object = None

    def open(self, open_llm, **options):
        return open_llm(self.model, draft_model=self.drafter, **options)


def _new_folder():
    return Path(tempfile.mkdtemp(dir=_SCRATCH.name))


def _causal(length, window=None):
    import torch

    distance = torch.arange(length)[:, None] - torch.arange(length)
    return torch.where((distance >= 0) & (distance < (window or length)), 0.0, -torch.inf)[None, None]


def _chain(step, states, tokens, draft):
    """Runs a head over the whole sequence once for each guess, and feeds its last state back."""
    import torch

    for depth in range(len(draft) + 1):
        logits, made = step(torch.tensor([tokens[1:] + draft[:depth]]), states)
        states = torch.cat([states, made[:, -1:]], dim=1)
    return logits[0, -1].numpy()


def small_model(family, drafter):
    def logits(tokens, draft):
        import torch

        with torch.no_grad():
            return reference(drafter)(torch.tensor([tokens + draft])).logits[0, -1].numpy()

    return Pair(checkpoint(family), checkpoint(drafter), logits)


@functools.cache
def mtp(family):
    """The block is transformers' `MtpLayer`, stored under the names that the family's makers use."""
    import torch
    from transformers.modeling_layers import MtpLayer

    model = reference(family)
    base, is_qwen = model.model, family.startswith("qwen")
    like = model.config.layer_types.index("full_attention") if is_qwen else len(base.layers) - 1
    torch.manual_seed(1)
    head = MtpLayer(model.config, type(base.layers[like]), type(base.norm), like)
    head.mtp_block.load_state_dict(base.layers[like].state_dict())  # not every tensor starts with values
    randomize(head)
    prefix, names = ("mtp.", _QWEN_NAMES) if is_qwen else (f"model.layers.{len(base.layers)}.", _GLM_NAMES)
    stored = {}
    for name, tensor in head.state_dict().items():
        first = name.partition(".")[0] + "."
        stored[prefix + names.get(first, first) + name.removeprefix(first)] = tensor
    if not is_qwen:
        stored[f"{prefix}embed_tokens.weight"] = base.embed_tokens.weight.detach().clone()
        stored[f"{prefix}shared_head.head.weight"] = model.lm_head.weight.detach().clone()
    folder = copy_checkpoint(_new_folder(), family)
    edit_weights(folder, lambda tensors: tensors | stored)

    def step(ids, states):
        positions = torch.arange(1, ids.shape[1] + 1)[None]
        rotary = base.rotary_emb(states, positions.expand(3, 1, -1) if "qwen3_5" in family else positions)
        made = head(base.embed_tokens(ids), states, rotary, _causal(ids.shape[1]), positions, None)
        return model.lm_head(made), made

    @torch.no_grad()
    def logits(tokens, draft):
        return _chain(step, base(torch.tensor([tokens[:-1]])).last_hidden_state, tokens, draft)

    return Pair(folder, None, logits)


@functools.cache
def eagle3(
    family="llama",
    *flags,
    layer_type="llama",
    num_layers=1,
    window=None,
    vocab_size=VOCAB_SIZE,
    points=(1, 0, 1),
):
    """Made of transformers' layers, as the paper describes it. A slow test compares with speculators itself."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModel

    model, hidden = reference(family), reference(family).config.hidden_size
    sizes = {**COMMON, "num_hidden_layers": num_layers, "head_dim": 14, "hidden_size": hidden}
    config = AutoConfig.for_model(layer_type, **sizes)
    torch.manual_seed(2)
    head = AutoModel.from_config(config, attn_implementation="eager")
    first, norm = head.layers[0], type(head.norm)
    for name in ("q_proj", "k_proj", "v_proj"):
        width = getattr(first.self_attn, name).out_features
        setattr(first.self_attn, name, torch.nn.Linear(2 * hidden, width, bias=False))
    first.hidden_norm = norm(hidden)
    head.fc = torch.nn.Linear(3 * hidden, hidden, bias=False)
    head.lm_head = torch.nn.Linear(hidden, vocab_size, bias=False)
    head.input_norm = norm(3 * hidden) if "norm_before_fc" in flags else torch.nn.Identity()
    head.fc_norm = torch.nn.ModuleList(
        norm(hidden) if "fc_norm" in flags else torch.nn.Identity() for _ in points
    )
    randomize(head)

    kept = torch.randperm(VOCAB_SIZE)[:vocab_size].sort().values
    tables = {"d2t": kept - torch.arange(vocab_size), "t2d": torch.isin(torch.arange(VOCAB_SIZE), kept)}
    folder = _new_folder()
    save_file(head.state_dict() | (tables if vocab_size < VOCAB_SIZE else {}), folder / "model.safetensors")
    windows = {"sliding_window": window, "layer_types": ["sliding_attention"] * num_layers} if window else {}
    settings = {
        "speculators_model_type": "eagle3",
        "architectures": ["Eagle3DraftModel"],
        "transformer_layer_config": config.to_diff_dict() | windows,
        "draft_vocab_size": vocab_size,
        "eagle_aux_hidden_state_layer_ids": points,
    }
    (folder / "config.json").write_text(json.dumps(settings | dict.fromkeys(flags, True)))

    def step(ids, states):
        rotary = head.rotary_emb(states, torch.arange(1, ids.shape[1] + 1)[None])
        context = {"position_embeddings": rotary, "attention_mask": _causal(ids.shape[1], window)}
        normed = first.hidden_norm(states)
        mixed, _ = first.self_attn(
            torch.cat([first.input_layernorm(head.embed_tokens(ids)), normed], -1), **context
        )
        made = mixed + (normed if "norm_before_residual" in flags else states)
        made = made + first.mlp(first.post_attention_layernorm(made))
        for layer in head.layers[1:]:
            made = layer(made, **context)
        return head.lm_head(head.norm(made)), head.norm(made) if "norm_output" in flags else made

    @torch.no_grad()
    def logits(tokens, draft):
        states = model(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        parts = [part_norm(states[point]) for part_norm, point in zip(head.fc_norm, points, strict=True)]
        return _chain(step, head.fc(head.input_norm(torch.cat(parts, -1))), tokens, draft)

    return Pair(checkpoint(family), folder, logits)


@functools.cache
def assistant(family="gemma4", *, clustered=False):
    """The reference gets the keys and values that the last token's query can see in the target."""
    import torch
    from transformers import AutoConfig, Gemma4AssistantConfig, Gemma4AssistantForCausalLM

    model, window = reference(family), FAMILIES[family]["sliding_window"]
    own = {
        "hidden_size": 44,
        "num_attention_heads": 4,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "num_kv_shared_layers": 3,
        **dict.fromkeys(("hidden_size_per_layer_input", "vocab_size_per_layer_input"), 0),
        **dict.fromkeys(("enable_moe_block", "use_double_wide_mlp"), False),
    }
    config = Gemma4AssistantConfig(
        text_config=AutoConfig.for_model(**COMMON | FAMILIES[family] | own),
        backbone_hidden_size=model.config.hidden_size,
        use_ordered_embeddings=clustered,
        num_centroids=7,
        centroid_intermediate_top_k=7,
        attn_implementation="eager",
    )
    torch.manual_seed(3)
    head = randomize(Gemma4AssistantForCausalLM(config))
    if clustered:
        head.masked_embedding.token_ordering.copy_(torch.randperm(VOCAB_SIZE))

    @torch.no_grad()
    def logits(tokens, draft):
        target = model.model(torch.tensor([tokens[:-1]]), use_cache=False, return_shared_kv_states=True)
        state, seen = target.last_hidden_state[:, -1:], dict(target.shared_kv_states)
        seen["sliding_attention"] = tuple(part[:, :, 1 - window :] for part in seen["sliding_attention"])
        for token in tokens[-1:] + draft:
            both = torch.cat([model.model.embed_tokens(torch.tensor([[token]])), state], dim=-1)
            output = head(
                inputs_embeds=both, position_ids=torch.tensor([[len(tokens) - 1]]), shared_kv_states=seen
            )
            state = output.last_hidden_state
        return output.logits[0, -1].numpy()

    return Pair(checkpoint(family), save(head, _new_folder()), logits)


class Watch:
    """Has an LLM draft `length` tokens with its drafter alone, and keeps the logits of each guess.

    Given the `outputs` to come, it replaces the guesses: right for each number of tokens in turn, and then wrong.
    """

    def __init__(self, llm, outputs=(), length=3):
        self.llm, self.logits, self.guesses, self.verified = llm, {}, {}, Counter()
        self._texts = engine.ScriptedDrafts(outputs).texts
        self._turns, self._num_right = itertools.cycle(range(length + 1)), {}
        speculator, model = engine.on_engine(llm, lambda core: (core._speculator, core.model.drafter))
        sampling, drafter = model.executors["sample"], speculator.guesser.drafter
        self._rows = sampling._lowered.array(sampling.program.head[-1].logits)
        self._guess, drafter.guess = drafter.guess, self._steered
        room, observe = drafter.room, speculator.observe
        drafter.room = lambda chunk: min(room(chunk), length)
        speculator._propose = lambda *_: []

        def count(chunk, num_accepted):
            self.verified[len(chunk.draft), num_accepted] += 1
            observe(chunk, num_accepted)

        speculator.observe = count
        engine.drafting_freely(llm)

    @property
    def accepted_lengths(self):
        return {accepted for drafted, accepted in self.verified if drafted}

    def _steered(self, chunks, drafts):
        guesses, rows = self._guess(chunks, drafts), iter(self._rows)
        for index, (chunk, draft) in enumerate(zip(chunks, drafts, strict=True)):
            if guesses[index] is None:
                continue
            key = tuple(chunk.sequence.tokens), tuple(draft)
            logits = next(rows).copy()
            assert np.array_equal(self.logits.setdefault(key, logits), logits)
            self.guesses[key] = guesses[index]
            if not draft:
                self._num_right[chunk.seat] = next(self._turns)
            known = chunk.sequence.tokens + draft
            if text := next((text for text in self._texts if text[: len(known)] == known != text), None):
                token = (text[len(known)] + (len(draft) == self._num_right[chunk.seat])) % VOCAB_SIZE
                guesses[index] = guesses[index]._replace(token=token)
        return guesses
