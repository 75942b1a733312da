"""What /metrics reports."""

from collections.abc import Iterator
from dataclasses import asdict

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from sennit.engine.core import Stats
from sennit.server.vllm_metrics import SECONDS_BUCKETS, VllmMetrics


class Metrics:
    def __init__(self, model_name: str) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.vllm = VllmMetrics(model_name, registry)

        def seconds(name: str, text: str) -> Histogram:
            return Histogram(f"sennit_{name}_seconds", text, buckets=SECONDS_BUCKETS, registry=registry)

        self.first_token = seconds(
            "time_to_first_token", "From a request's arrival to a choice's first token."
        )
        self.token_gap = seconds("inter_token_latency", "Between two tokens of a choice.")
        self.duration = seconds("request_duration", "From a request's arrival to its last token.")
        self.responses = Counter("sennit_responses", "By HTTP status.", ["status"], registry=registry)
        self.aborted = Counter("sennit_aborted_requests", "Ended before they were done.", registry=registry)
        self.deferred = Gauge(
            "sennit_deferred_calls", "Waiting for room for their replies.", registry=registry
        )

    def render(self, stats: Stats) -> bytes:
        self.vllm.stats = stats
        return generate_latest(_StatsCollector(stats)) + generate_latest(self._registry)


class _StatsCollector(Collector):
    """Each field of `Stats`, under its own name."""

    def __init__(self, stats: Stats) -> None:
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        for field, value in asdict(self._stats).items():
            name, text = f"sennit_{field}", f"llm.stats().{field}"
            if isinstance(value, dict):
                family = GaugeMetricFamily(name, text, labels=["group"])
                for group, amount in value.items():
                    family.add_metric([group], amount)
                yield family
            elif field in ("num_running", "num_waiting") or field.endswith("_bytes"):
                yield GaugeMetricFamily(name, text, value)
            else:
                yield CounterMetricFamily(name, text, value)
