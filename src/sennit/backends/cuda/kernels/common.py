"""What the kernels share: overlapping with the kernel before, activations and products."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

INTERPRETED = constexpr(bool(triton.knobs.runtime.interpret))
INFINITY = constexpr(float("inf"))


@triton.jit
def start_next(OVERLAP: constexpr) -> None:
    """Lets the next kernel start, as far as its `wait`.

    Until then a kernel may read only what the step doesn't write before it: weights, the step's tables and
    its own layer's recurrent state.
    """
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def wait(OVERLAP: constexpr) -> None:
    """Until every earlier kernel has finished. Each program calls this, even one that has no work."""
    if OVERLAP:
        gdc_wait()


@triton.jit
def wait_then_start_next(OVERLAP: constexpr) -> None:
    """For a large kernel. If several of those started early, they would crowd onto the same multiprocessors."""
    wait(OVERLAP)
    start_next(OVERLAP)


@triton.jit
def sigmoid(x: tensor) -> tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def softplus(x: tensor) -> tensor:
    """log(1 + t) is 2 atanh(t / (2 + t)), whose series keeps the precision of a small t."""
    t = tl.exp(-tl.abs(x))
    s = t / (2 + t)
    z = s * s
    series = 1 + z * (1 / 3 + z * (1 / 5 + z * (1 / 7 + z * (1 / 9 + z * (1 / 11 + z / 13)))))
    return tl.maximum(x, 0.0) + 2 * s * series


@triton.jit
def activate(x: tensor, KIND: constexpr) -> tensor:
    if KIND == "silu":
        x = x * sigmoid(x)
    elif KIND == "sigmoid":
        x = sigmoid(x)
    elif KIND == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif KIND == "gelu_tanh":
        x = x * sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif KIND == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif KIND == "tanh":
        x = 2 * sigmoid(2 * x) - 1
    elif KIND == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif KIND == "clamped_gate":
        x = tl.where(x > 7, 7.0, x)
        x = x * sigmoid(1.702 * x)
    elif KIND == "clamped_up":
        x = tl.where(x > 7, 7.0, tl.where(x < -7, -7.0, x)) + 1
    else:
        tl.static_assert(KIND == "none")
    return x


@triton.jit
def dot(a: tensor, b: tensor, total: tensor) -> tensor:
    """total + a b, summed in float32. Operands in float32 keep all their bits."""
    if INTERPRETED:  # whose product of bfloat16 is that of the bit patterns
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def load_floats(pointers: tensor, mask: tensor) -> tensor:
    return tl.load(pointers, mask, 0.0).to(tl.float32)
