"""The metrics that vLLM's dashboards and routers read, under its names and labels."""

from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from sennit.engine.core import Stats
from sennit.engine.outputs import RequestOutput

SECONDS_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)
_TOKEN_BUCKETS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
_LABELS = ("model_name", "engine")
_COUNTERS = {  # each with its field of `Stats`
    "prompt_tokens": "num_prompt_tokens",
    "generation_tokens": "num_generated_tokens",
    "prefix_cache_queries": "num_prompt_tokens",
    "prefix_cache_hits": "num_cached_tokens",
    "num_preemptions": "num_preemptions",
    "spec_decode_num_draft_tokens": "num_drafted_tokens",
    "spec_decode_num_accepted_tokens": "num_accepted_tokens",
}


class VllmMetrics(Collector):
    """Set `stats` before each collection."""

    def __init__(self, model_name: str, registry: CollectorRegistry) -> None:
        self.stats: Stats | None = None
        self._labels = labels = (model_name, "0")
        registry.register(self)

        def histogram(name: str, text: str, buckets: Sequence[float] = SECONDS_BUCKETS) -> Histogram:
            return Histogram(f"vllm:{name}", text, _LABELS, buckets=buckets, registry=registry).labels(
                *labels
            )

        self.first_token = histogram("time_to_first_token_seconds", "From arrival to a first token.")
        self.token_gap = histogram("inter_token_latency_seconds", "Between two outputs of a choice.")
        self._duration = histogram("e2e_request_latency_seconds", "From arrival to the last token.")
        self._queue = histogram("request_queue_time_seconds", "From arrival to the first step.")
        self._prefill = histogram("request_prefill_time_seconds", "From the first step to the first token.")
        self._decode = histogram("request_decode_time_seconds", "From the first token to the last.")
        self._per_token = histogram("request_time_per_output_token_seconds", "Decode time for each token.")
        self._prompt = histogram("request_prompt_tokens", "Of a prompt.", _TOKEN_BUCKETS)
        self._generated = histogram("request_generation_tokens", "Of a choice.", _TOKEN_BUCKETS)
        self._longest = histogram(
            "request_max_num_generation_tokens", "Of the longest choice.", _TOKEN_BUCKETS
        )
        self._successes = Counter(
            "vllm:request_success", "Finished choices.", (*_LABELS, "finished_reason"), registry=registry
        )

    def observe(self, output: RequestOutput, arrival_time: float) -> None:
        """Count a request that has succeeded."""
        times, lengths = output.metrics, [len(sample.token_ids) for sample in output.outputs]
        end = times.finished_time or arrival_time
        first_token = times.first_token_time or end
        first_step = times.first_scheduled_time or times.arrival_time
        self._duration.observe(end - arrival_time)
        self._queue.observe(first_step - arrival_time)
        self._prefill.observe(first_token - first_step)
        self._decode.observe(end - first_token)
        self._per_token.observe((end - first_token) / max(max(lengths) - 1, 1))
        self._prompt.observe(len(output.prompt_token_ids))
        self._longest.observe(max(lengths))
        for sample, length in zip(output.outputs, lengths, strict=True):
            self._generated.observe(length)
            self._successes.labels(*self._labels, sample.finish_reason).inc()

    def collect(self) -> Iterator[Metric]:
        if (stats := self.stats) is None:
            return
        gauges = {
            "num_requests_running": ("Sequences in the batch.", stats.num_running),
            "num_requests_waiting": ("Sequences in the queue.", stats.num_waiting),
            "kv_cache_usage_perc": (
                "The share of the budget that running sequences hold, from 0 to 1.",
                stats.running_cache_bytes / max(stats.cache_budget_bytes, 1),
            ),
        }
        for name, (text, value) in gauges.items():
            gauge = GaugeMetricFamily(f"vllm:{name}", text, labels=_LABELS)
            gauge.add_metric(self._labels, value)
            yield gauge
        for name, field in _COUNTERS.items():
            counter = CounterMetricFamily(f"vllm:{name}", f"llm.stats().{field}", labels=_LABELS)
            counter.add_metric(self._labels, getattr(stats, field))
            yield counter
