"""A job on Ray Data. Actors run the rows, and the process that started the job keeps its output."""

import contextlib
import itertools
import logging
import pickle
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from sennit import machine
from sennit.errors import InvalidArgumentError, SennitError
from sennit.jobs.actor import load_reserved
from sennit.jobs.connection import connect
from sennit.jobs.manifest import Manifest
from sennit.jobs.readers import Row
from sennit.jobs.run import Job
from sennit.jobs.worker import Outcome, run_rows, window_rows

# An actor works on this many blocks at once, so that its engine stays full while one of them ends.
_BLOCKS_PER_ACTOR = 4


class ClusterEngines:
    def __init__(self, address: str, num_actors: int | None) -> None:
        self._address, self._num_actors = address, num_actors

    def start(self, job: Job, isa: str | None) -> dict[str, Any]:
        self._job = job
        connect(self._address)
        with _reporting():
            self._threads, self._num_actors = divide_cpus(
                list(_node_cpus().values()), job.options.get("threads"), self._num_actors
            )
            probe = ray.remote(num_cpus=self._threads, max_calls=1)(_probe)
            settings: dict[str, Any] = _unwrap(ray.get(probe.remote(job, isa or common_isa())))
        return settings

    def run(self, rows: Iterable[Row], num_rows: int, manifest: Manifest) -> Generator[Outcome, None, None]:
        num_actors = min(self._num_actors or 1, num_rows)
        fair_rows = min(window_rows(self._job.options), num_rows // num_actors)
        block_rows, pending = max(fair_rows // _BLOCKS_PER_ACTOR, 1), iter(rows)
        _quieten_ray_data()
        with _reporting():
            blocks = iter(lambda: list(itertools.islice(pending, block_rows)), [])
            dataset = ray.data.from_arrow_refs([ray.put(_pack(block)) for block in blocks]).map_batches(
                _JobActor,
                fn_constructor_args=(self._job, manifest),
                batch_size=None,
                batch_format="pyarrow",
                num_cpus=self._threads,
                compute=ray.data.ActorPoolStrategy(
                    size=num_actors,
                    max_tasks_in_flight_per_actor=_BLOCKS_PER_ACTOR,
                    max_concurrent_calls_per_actor=_BLOCKS_PER_ACTOR,
                    enable_true_multi_threading=True,
                ),
            )
            for table in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                yield from map(_unwrap, _unpack(table))

    def close(self) -> None:
        ray.shutdown()


class _JobActor:
    """What stops the job travels as a result. Raised, it would come back wrapped, or start a new actor."""

    def __init__(self, job: Job, manifest: Manifest) -> None:
        self._failure: Exception | None = None
        self._window = window_rows(job.options)
        try:
            self._engine = load_reserved(job.model, manifest.settings["isa"], job.options).engine
            settings = job.settings(self._engine) | {"input": manifest.settings["input"]}
            advice = "give every node the same model and the same Sennit"
            manifest.check(settings, "the job", advice)
            if not manifest.is_current(settings):
                raise InvalidArgumentError(f"the job is running on another build of Sennit; {advice}")
            self._begin = job.task.bind(self._engine, manifest.model_name, manifest.settings["input"])
        except (SennitError, OSError) as error:
            self._failure = _on_this_node(error)

    def __call__(self, block: Any) -> Any:
        if self._failure is not None:
            return _pack([self._failure])
        results: list[Outcome | Exception] = []
        try:
            results += run_rows(self._engine, self._begin, _unpack(block), self._window)
        except (SennitError, OSError) as error:
            results.append(_on_this_node(error))
        return _pack(results)


def divide_cpus(node_cpus: Sequence[int], threads: int | None, num_actors: int | None) -> tuple[int, int]:
    """Each actor's CPUs, and the number of actors. By default an actor is as large as the smallest node."""

    def fitting(size: int) -> int:
        return sum(cpus // size for cpus in node_cpus)

    if threads is None and num_actors is None:
        threads = min(node_cpus, default=1)
    elif threads is None:
        sizes = range(1, max(node_cpus, default=0) + 1)
        threads = max((size for size in sizes if fitting(size) >= (num_actors or 1)), default=1)
    if threads < 1 or fitting(threads) < (num_actors or 1):
        raise InvalidArgumentError(
            f"the cluster's nodes have {list(node_cpus)} CPUs, which can't hold {num_actors or 1} x {threads}; "
            "change --ray-actors or --threads, or add nodes"
        )
    return threads, num_actors or fitting(threads)


def common_isa() -> str:
    """The fastest instruction set that every node of the cluster has."""
    task = ray.remote(_usable_isas)
    strategies = (NodeAffinitySchedulingStrategy(node, soft=False) for node in _node_cpus())
    first, *others = ray.get([task.options(num_cpus=0, scheduling_strategy=on).remote() for on in strategies])
    return str(next(isa for isa in reversed(first) if all(isa in other for other in others)))


def _usable_isas() -> list[str]:
    """Slowest first, up to the one that this node would choose."""
    available = machine.available_isas()
    return available[: available.index(machine.isa()) + 1]


def _node_cpus() -> Mapping[str, int]:
    cpus = {node["NodeID"]: int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]}
    return {node: count for node, count in cpus.items() if count}


def _probe(job: Job, isa: str) -> dict[str, Any] | Exception:
    try:
        with load_reserved(job.model, isa, job.options) as llm:
            return job.settings(llm.engine)
    except (SennitError, OSError) as error:
        return _on_this_node(error)


def _on_this_node(error: Exception) -> SennitError:
    return SennitError(f"on the node {ray.util.get_node_ip_address()}, {error}")


def _unwrap(result: Any) -> Any:
    if isinstance(result, Exception):
        raise result
    return result


def _pack(values: Iterable[Any]) -> Any:
    """Rows may differ in shape, and so have no Arrow schema of their own."""
    return pa.table({"pickled": pa.array(map(pickle.dumps, values), pa.large_binary())})


def _unpack(table: Any) -> list[Any]:
    return [pickle.loads(data) for data in table["pickled"].to_pylist()]


def _quieten_ray_data() -> None:
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)


@contextlib.contextmanager
def _reporting() -> Generator[None, None, None]:
    try:
        yield
    except (ray.exceptions.RayError, ConnectionError) as error:
        cause = (str(error).strip() or repr(error)).splitlines()[-1]
        raise SennitError(
            f"the Ray job failed ({cause:.300}); check that every node is up and has Sennit, and run it again"
        ) from None
