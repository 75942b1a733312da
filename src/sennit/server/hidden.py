"""Hidden states in replies: inline, or as the path of a file."""

from pathlib import Path
from typing import Any

from sennit.engine.connectors import HiddenStatesParams
from sennit.engine.engine import Engine
from sennit.engine.request import Request
from sennit.errors import InvalidArgumentError
from sennit.extract import SafetensorsConnector
from sennit.server.bodies import GenerationBody
from sennit.server.settings import MAX_INLINE_BYTES, Settings
from sennit.server.wire import Base64, Json, Lazy, blaming


class HiddenStatesPolicy:
    """Decides which hidden states a request gets."""

    def __init__(self, engine: Engine, settings: Settings) -> None:
        self._engine = engine
        self._connector = None
        if settings.hidden_states_dir is not None:
            last, layers = engine.num_layers, settings.hidden_states_layers
            if layers is None:
                layers = sorted({min(2, last), last // 2, max(last - 3, 0), last})
            self._layers = self._engine.resolve_layers(layers)
            self._connector = SafetensorsConnector(
                settings.hidden_states_dir, model=settings.model_name, lock_files=True
            )

    def params(self, body: GenerationBody) -> HiddenStatesParams | None:
        inline, transfer = body.hidden_states, body.kv_transfer_params
        if body.stream:
            if inline or transfer:
                field = "hidden_states" if inline else "kv_transfer_params"
                raise InvalidArgumentError(
                    f"{field} is set in a stream, which carries none; turn off stream", field
                )
            return None
        if transfer and (inline or self._connector is None):
            raise InvalidArgumentError(
                "kv_transfer_params is set, but no file is written with hidden_states or without --hidden-states-dir",
                "kv_transfer_params",
            )
        if inline:
            with blaming("hidden_states.layers", "layers"):
                return HiddenStatesParams(
                    **{**dict(inline), "layers": self._engine.resolve_layers(inline.layers)}
                )
        if self._connector is None:
            return None
        return HiddenStatesParams(
            layers=self._layers,
            include_output_tokens=transfer is not None and transfer.include_output_tokens,
            connector=self._connector,
        )


def inline_bytes(request: Request) -> int:
    taps, wanted = request.taps, request.params.hidden_states
    if taps is None or wanted is None or wanted.connector is not None:
        return 0
    return (
        request.params.n * (1 if wanted.pooling else taps.num_rows) * len(taps.layers) * taps.hidden_size * 4
    )


def check_inline_bytes(num_bytes: int) -> None:
    if num_bytes > MAX_INLINE_BYTES:
        raise InvalidArgumentError(
            f"hidden_states could take {num_bytes} bytes or more, and the limit is {MAX_INLINE_BYTES}; "
            "ask for fewer layers, prompts or max_tokens, or for pooling",
            "hidden_states",
        )


def choice_fields(request: Request, states: Any) -> Json:
    if request.taps is None:
        return {}
    if isinstance(states, Path):
        return {"hidden_states_path": str(states)}
    data = Base64(memoryview(states.astype("<f4", copy=False).ravel()).cast("B"))
    layers = list(request.taps.layers)
    return {"hidden_states": Lazy(layers=layers, dtype="float32", shape=list(states.shape), data=data)}


def remove_files(request: Request) -> None:
    """For a request that is done, and whose reply nobody will see."""
    for stream in request.streams:
        if isinstance(path := stream.result, Path):
            path.unlink(missing_ok=True)
            path.with_name(f"{path.name}.lock").unlink(missing_ok=True)
