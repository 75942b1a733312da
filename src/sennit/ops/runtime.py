"""The threads that all ops share, and the running of one op on them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from sennit import _native
from sennit.errors import InvalidArgumentError
from sennit.system import default_threads
from sennit.validation import integer

_pool: _native.ThreadPool | None = None
_own_pool: ContextVar[_native.ThreadPool | None] = ContextVar("pool", default=None)


def set_threads(threads: int | None) -> None:
    """Run later ops on this many threads. None restores the default: the physical cores available."""
    global _pool
    if threads is None:
        _pool = None
    else:
        _pool = _native.ThreadPool(integer("threads", threads, 1, _native.MAX_THREADS))


def shared_pool() -> _native.ThreadPool:
    global _pool
    pool = _pool = _pool or _native.ThreadPool(min(default_threads(), _native.MAX_THREADS))
    return pool


@contextmanager
def on_pool(pool: _native.ThreadPool) -> Iterator[None]:
    """Within the block, this thread's ops run on `pool`."""
    token = _own_pool.set(pool)
    try:
        yield
    finally:
        _own_pool.reset(token)


@contextmanager
def one_step(num_rows: int) -> Iterator[tuple[_native.Plan, _native.Batch]]:
    """A plan and a batch to fill, which run when the block ends."""
    try:
        plan, batch = _native.Plan(_native.select_kernels(), num_rows), _native.Batch()
        yield plan, batch
        plan.run(_own_pool.get() or shared_pool(), batch)
    except ValueError as error:  # the native contract's refusals
        raise InvalidArgumentError(str(error)) from None
