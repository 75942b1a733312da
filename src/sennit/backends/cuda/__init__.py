"""The CUDA back end: programs lowered to Triton kernels, with PyTorch for memory, streams and graphs.

Importing any module of it needs the extra `[cuda]`. With TRITON_INTERPRET=1 it runs on CPU tensors.
"""

from sennit.errors import InvalidArgumentError

try:
    import torch  # noqa: F401
    import triton  # noqa: F401
except ImportError as error:
    raise InvalidArgumentError(
        f"a GPU needs PyTorch and Triton ({error}); install them with: pip install 'sennit[cuda]'", "device"
    ) from error
