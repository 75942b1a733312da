import enum
from collections.abc import Sequence
from typing import Annotated

import numpy
from numpy.typing import NDArray

FINGERPRINT: str = ...

PAGE_TOKENS: int = 32

BLOCK_INPUTS: int = 32

MAX_THREADS: int = 1024

HUGE_PAGE_BYTES: int = 2097152

def prefer_nodes(address: int, size: int, nodes: Sequence[int]) -> bool: ...

class DType(enum.Enum):
    float32 = 0

    bfloat16 = 1

    float16 = 2

    int32 = 3

    int8 = 5

    int4 = 6

    ggml = 7

class Activation(enum.Enum):
    none = 0

    silu = 1

    sigmoid = 2

    gelu = 3

    gelu_tanh = 4

    relu = 5

    tanh = 6

    relu2 = 7

    clamped_gate = 8

    clamped_up = 9

class Kernels:
    @property
    def name(self) -> str: ...
    def input_dtype(self, weights: DType) -> DType: ...

def available_kernels() -> list[Kernels]: ...
def select_kernels(name: str = "") -> Kernels: ...

class ScalingModel:
    @property
    def num_phases(self) -> int: ...
    @property
    def seconds(self) -> float: ...
    @property
    def saved_seconds(self) -> float: ...

class ThreadPool:
    def __init__(self, threads: int, places: Sequence[Sequence[int]] = []) -> None: ...
    def begin_model(self, threads: int) -> None: ...
    def end_model(self) -> ScalingModel: ...
    @property
    def threads(self) -> int: ...

class Memory:
    def __init__(self, size: int, huge_pages: bool) -> None: ...
    def release(self, offset: int, size: int) -> None: ...
    def view(self) -> Annotated[NDArray[numpy.uint8], dict(shape=(None,))]: ...

def expand_blocks(
    dtype: DType,
    wide: bool,
    ggml_type: str,
    codes: Annotated[NDArray, dict(device="cpu", writable=False)],
    scales: Annotated[NDArray, dict(device="cpu", writable=False)] | None,
    zeros: Annotated[NDArray, dict(device="cpu", writable=False)] | None,
    out: Annotated[NDArray, dict(device="cpu", writable=False)],
) -> None:
    """Writes the exact values of stored rows."""

class Sampler:
    def __init__(
        self,
        prompt: Sequence[int],
        temperature: float = 0.0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        top_k: int = 0,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        seed: int = 0,
        sample_index: int = 0,
        processed_logprobs: bool = False,
        min_tokens: int = 0,
        end_tokens: Sequence[int] = [],
        bias_tokens: Sequence[int] = [],
        bias_values: Sequence[float] = [],
        reply: Sequence[int] = [],
    ) -> None: ...

class Batch:
    def __init__(self) -> None: ...
    def clear(self) -> None: ...
    def add_sequence(self, tokens: Sequence[int], start: int, tables: Sequence[Sequence[int]]) -> None: ...
    def score(
        self,
        first: int,
        targets: Sequence[int],
        logprobs: Annotated[NDArray, dict(device="cpu", writable=False)],
        ids: Annotated[NDArray, dict(device="cpu", writable=False)],
    ) -> None: ...
    def sample(
        self,
        sampler: Sampler,
        count: int = 1,
        logprobs: Annotated[NDArray, dict(device="cpu", writable=False)] | None = None,
        ids: Annotated[NDArray, dict(device="cpu", writable=False)] | None = None,
        allowed: Annotated[NDArray, dict(device="cpu", writable=False)] | None = None,
    ) -> None: ...
    def copy(
        self, pool: Annotated[NDArray, dict(device="cpu", writable=False)], source: int, target: int
    ) -> None: ...
    def bind(
        self,
        keys: Annotated[NDArray, dict(device="cpu", writable=False)],
        values: Annotated[NDArray, dict(device="cpu", writable=False)],
        bias: Annotated[NDArray, dict(device="cpu", writable=False)] | None = None,
        bias_heads: int = 1,
        bias_row: int = 0,
    ) -> None: ...
    def pick(self, first: int, count: int) -> None: ...
    def tap(self, point: int, pages: Sequence[int]) -> None: ...
    @property
    def num_rows(self) -> int: ...
    @property
    def num_chunk_tables(self) -> int: ...
    def chunk_table(self) -> list[list[int]]:
        """The (sequence, chunk) rows that the latest run took its work from."""

    def output_tokens(self) -> list[int | None]:
        """The token of each output, or None where the logits gave none."""

class Matrix:
    def __init__(
        self,
        kernels: Kernels,
        dtype: DType,
        outputs: int,
        inputs: int,
        groups: int = 1,
        gated: bool = False,
        wide: bool = False,
        ggml_type: str = "",
    ) -> None: ...
    def attach(self, storage: Annotated[NDArray, dict(device="cpu", writable=False)]) -> None:
        """Give the matrix `nbytes` zeroed bytes to live in."""

    @property
    def nbytes(self) -> int: ...
    @property
    def dtype(self) -> DType: ...
    @property
    def groups(self) -> int: ...
    @property
    def outputs(self) -> int: ...
    @property
    def inputs(self) -> int: ...
    @property
    def gated(self) -> bool: ...

class PageLayout:
    def __init__(
        self,
        kernels: Kernels,
        dtype: DType,
        heads: int,
        key_dim: int,
        value_dim: int,
        latent: bool = False,
        quantized: bool = False,
    ) -> None: ...
    @property
    def nbytes(self) -> int: ...

class Window:
    def __init__(self, sliding: int = 0, chunk: int = 0) -> None: ...

class Plan:
    def __init__(self, kernels: Kernels, max_tokens: int) -> None: ...
    def __len__(self) -> int: ...
    def set_condition(self, point: int | None) -> None: ...
    def begin_tail(
        self, carried: Sequence[Annotated[NDArray, dict(device="cpu", writable=False)]]
    ) -> None: ...
    def begin_chain(self) -> None: ...
    def end_chain(self) -> None: ...
    def begin_head(self, max_outputs: int) -> None: ...
    def set_profiling(self, on: bool) -> None: ...
    def seconds(self) -> list[float]: ...
    def run(self, pool: ThreadPool, batch: Batch, stop: int | None = None) -> float: ...
    def pack(
        self,
        source: Annotated[NDArray, dict(device="cpu", writable=False)],
        matrix: Matrix,
        group: int = 0,
        first: int = 0,
        up: bool = False,
    ) -> None: ...
    def quantize(
        self,
        source: Annotated[NDArray, dict(device="cpu", writable=False)],
        dtype: DType,
        codes: Annotated[NDArray, dict(device="cpu", writable=False)],
        scales: Annotated[NDArray, dict(device="cpu", writable=False)],
        zeros: Annotated[NDArray, dict(device="cpu", writable=False)],
        importance: Annotated[NDArray, dict(device="cpu", writable=False)] | None = None,
        search: bool = True,
    ) -> None: ...
    def pack_blocks(
        self,
        codes: Annotated[NDArray, dict(device="cpu", writable=False)],
        scales: Annotated[NDArray, dict(device="cpu", writable=False)] | None,
        zeros: Annotated[NDArray, dict(device="cpu", writable=False)] | None,
        matrix: Matrix,
        group: int = 0,
        first: int = 0,
        up: bool = False,
    ) -> None: ...
    def embed(
        self,
        table: Matrix,
        out: Annotated[NDArray, dict(device="cpu", writable=False)],
        scale: float = 1.0,
        add_positions: bool = False,
    ) -> None: ...
    def linear(
        self,
        x: Annotated[NDArray, dict(device="cpu", writable=False)],
        matrix: Matrix,
        out: Annotated[NDArray, dict(device="cpu", writable=False)],
        bias: Annotated[NDArray, dict(device="cpu", writable=False)] | None = None,
        activation: Activation = Activation.none,
        scale: float = 1.0,
        accumulate: bool = False,
        offsets: Annotated[NDArray, dict(device="cpu", writable=False)] | None = None,
        x_step: int = 0,
        out_step: int = 0,
        multiply: bool = False,
        places: Annotated[NDArray, dict(device="cpu", writable=False)] | None = None,
    ) -> None: ...
    def norm(
        self,
        x: Annotated[NDArray, dict(device="cpu", writable=False)],
        out: Annotated[NDArray, dict(device="cpu", writable=False)],
        weight: Annotated[NDArray, dict(device="cpu", writable=False)] | None,
        bias: Annotated[NDArray, dict(device="cpu", writable=False)] | None,
        width: int,
        epsilon: float,
        center: bool = False,
        gate: Annotated[NDArray, dict(device="cpu", writable=False)] | None = None,
        gate_activation: Activation = Activation.none,
        gate_first: bool = False,
        accumulate: bool = False,
    ) -> None: ...
    def map(
        self,
        x: Annotated[NDArray, dict(device="cpu", writable=False)],
        out: Annotated[NDArray, dict(device="cpu", writable=False)],
        activation: Activation = Activation.none,
        input_scale: float = 1.0,
        scale: float = 1.0,
        factor: Annotated[NDArray, dict(device="cpu", writable=False)] | None = None,
        accumulate: bool = False,
        weight: Annotated[NDArray, dict(device="cpu", writable=False)] | None = None,
    ) -> None: ...
    def add_squares(
        self,
        x: Annotated[NDArray, dict(device="cpu", writable=False)],
        out: Annotated[NDArray, dict(device="cpu", writable=False)],
    ) -> None: ...
    def rotary_table(
        self,
        frequencies: Annotated[NDArray, dict(device="cpu", writable=False)],
        out: Annotated[NDArray, dict(device="cpu", writable=False)],
        scale: float = 1.0,
    ) -> None: ...
    def temperature_table(
        self,
        out: Annotated[NDArray, dict(device="cpu", writable=False)],
        period: float,
        scale: float,
        shift: int = 1,
    ) -> None: ...
    def rotate(
        self,
        x: Annotated[NDArray, dict(device="cpu", writable=False)],
        table: Annotated[NDArray, dict(device="cpu", writable=False)],
        head_dim: int,
        interleaved: bool = False,
    ) -> None: ...
    def write_cache(
        self,
        keys: Annotated[NDArray, dict(device="cpu", writable=False)],
        values: Annotated[NDArray, dict(device="cpu", writable=False)] | None,
        pages: Annotated[NDArray, dict(device="cpu", writable=False)] | None,
        layout: PageLayout,
        track: int,
    ) -> None: ...
    def attention(
        self,
        queries: Annotated[NDArray, dict(device="cpu", writable=False)],
        out: Annotated[NDArray, dict(device="cpu", writable=False)],
        pages: Annotated[NDArray, dict(device="cpu", writable=False)] | None,
        layout: PageLayout,
        track: int,
        scale: float,
        window: Window,
        softcap: float = 0.0,
        slopes: Annotated[NDArray, dict(device="cpu", writable=False)] | None = None,
        sinks: Annotated[NDArray, dict(device="cpu", writable=False)] | None = None,
        partials: Annotated[NDArray, dict(device="cpu", writable=False)] | None = None,
        keys: Annotated[NDArray, dict(device="cpu", writable=False)] | None = None,
        values: Annotated[NDArray, dict(device="cpu", writable=False)] | None = None,
    ) -> None: ...
    def convolve(
        self,
        x: Annotated[NDArray, dict(device="cpu", writable=False)],
        out: Annotated[NDArray, dict(device="cpu", writable=False)],
        taps: Annotated[NDArray, dict(device="cpu", writable=False)],
        bias: Annotated[NDArray, dict(device="cpu", writable=False)] | None,
        activation: Activation,
        states: Annotated[NDArray, dict(device="cpu", writable=False)],
        track: int,
    ) -> None: ...
    def delta_rule(
        self,
        queries: Annotated[NDArray, dict(device="cpu", writable=False)],
        keys: Annotated[NDArray, dict(device="cpu", writable=False)],
        values: Annotated[NDArray, dict(device="cpu", writable=False)],
        gates: Annotated[NDArray, dict(device="cpu", writable=False)],
        betas: Annotated[NDArray, dict(device="cpu", writable=False)],
        out: Annotated[NDArray, dict(device="cpu", writable=False)],
        states: Annotated[NDArray, dict(device="cpu", writable=False)],
        track: int,
        key_heads: int,
        value_heads: int,
        scale: float,
        normalize: bool = False,
        a_log: Annotated[NDArray, dict(device="cpu", writable=False)] | None = None,
        dt_bias: Annotated[NDArray, dict(device="cpu", writable=False)] | None = None,
        lower_bound: float = 0.0,
        beta_range: float = 0.0,
        packed: bool = True,
        sources: Annotated[NDArray, dict(device="cpu", writable=False)] | None = None,
        tiled_heads: bool = False,
    ) -> None: ...
    def mamba_scan(
        self,
        x: Annotated[NDArray, dict(device="cpu", writable=False)],
        b: Annotated[NDArray, dict(device="cpu", writable=False)],
        c: Annotated[NDArray, dict(device="cpu", writable=False)],
        dt: Annotated[NDArray, dict(device="cpu", writable=False)],
        out: Annotated[NDArray, dict(device="cpu", writable=False)],
        states: Annotated[NDArray, dict(device="cpu", writable=False)],
        track: int,
        groups: int,
        a_log: Annotated[NDArray, dict(device="cpu", writable=False)],
        dt_bias: Annotated[NDArray, dict(device="cpu", writable=False)],
        skip: Annotated[NDArray, dict(device="cpu", writable=False)],
        min_step: float,
        max_step: float,
    ) -> None: ...
    def route(
        self,
        logits: Annotated[NDArray, dict(device="cpu", writable=False)],
        x: Annotated[NDArray, dict(device="cpu", writable=False)],
        sorted: Annotated[NDArray, dict(device="cpu", writable=False)] | None,
        offsets: Annotated[NDArray, dict(device="cpu", writable=False)],
        places: Annotated[NDArray, dict(device="cpu", writable=False)],
        weights: Annotated[NDArray, dict(device="cpu", writable=False)],
        sigmoid: bool = False,
        renormalize: bool = False,
        scale: float = 1.0,
        bias: Annotated[NDArray, dict(device="cpu", writable=False)] | None = None,
        groups: int = 1,
        top_groups: int = 1,
        weigh_inputs: bool = False,
        group_experts: int = 2,
        epsilon: float = 1e-20,
        expert_scales: Annotated[NDArray, dict(device="cpu", writable=False)] | None = None,
    ) -> None: ...
    def combine(
        self,
        sorted: Annotated[NDArray, dict(device="cpu", writable=False)],
        places: Annotated[NDArray, dict(device="cpu", writable=False)],
        weights: Annotated[NDArray, dict(device="cpu", writable=False)] | None,
        out: Annotated[NDArray, dict(device="cpu", writable=False)],
        scale: float = 1.0,
    ) -> None: ...
    def store_rows(
        self,
        x: Annotated[NDArray, dict(device="cpu", writable=False)],
        pages: Annotated[NDArray, dict(device="cpu", writable=False)],
        point: int,
    ) -> None: ...
    def gather_picked(
        self,
        x: Annotated[NDArray, dict(device="cpu", writable=False)],
        out: Annotated[NDArray, dict(device="cpu", writable=False)],
    ) -> None: ...
    def gather_outputs(
        self,
        x: Annotated[NDArray, dict(device="cpu", writable=False)],
        out: Annotated[NDArray, dict(device="cpu", writable=False)],
    ) -> None: ...
    def sample(self, logits: Annotated[NDArray, dict(device="cpu", writable=False)]) -> None: ...
    def probe(
        self,
        memory: Annotated[NDArray, dict(device="cpu", writable=False)],
        dtype: DType,
        rounds: int,
        operations: Annotated[NDArray, dict(device="cpu", writable=False)],
        pace: int = 0,
    ) -> None: ...

class DecodeLoop:
    def __init__(self) -> None: ...
    def add(
        self,
        sampler: Sampler,
        tables: Sequence[Sequence[int]],
        start: int,
        tokens: Annotated[NDArray, dict(device="cpu", writable=False)],
        logprobs: Annotated[NDArray, dict(device="cpu", writable=False)],
    ) -> None: ...
    def run(self, plan: Plan, pool: ThreadPool, max_steps: int) -> int: ...
    def lengths(self) -> list[int | None]: ...
    @property
    def num_steps(self) -> int: ...
    @property
    def num_computed_tokens(self) -> int: ...

class Seats:
    def __init__(self, pools: Sequence[Annotated[NDArray, dict(device="cpu", writable=False)]]) -> None: ...
    def arrive(self, seat: int, sampler: Sampler | None) -> None: ...
    def run(
        self, plan: Plan, pool: ThreadPool, step: tuple, logprobs: dict, stop: int | None
    ) -> tuple[list, float]:
        """
        Runs a StepInput up to op `stop`, and fills `logprobs`. Returns the outputs' tokens and the seconds.
        """

    @property
    def num_chunk_tables(self) -> int: ...
