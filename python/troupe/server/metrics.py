"""For Prometheus."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from troupe.text_models import EmbeddingModel, LanguageModel

COUNTERS = {
    "prompt_tokens": "Tokens in prompts",
    "cached_prompt_tokens": "Those of them that the prefix cache held",
    "generated_tokens": "New tokens",
    "preemptions": "Sequences that gave their pages up",
}
GAUGES = {
    "running": "Sequences that have pages",
    "waiting": "Sequences that wait for them",
    "cache_tokens": "Tokens that the pages can hold",
    "cache_tokens_in_use": "Tokens in the pages of running sequences",
}


class ModelMetrics(Collector):
    def __init__(self, model: LanguageModel | EmbeddingModel) -> None:
        self.model = model

    def collect(self) -> Iterator[Metric]:
        if isinstance(self.model, EmbeddingModel):
            stages = self.model.pipeline.statistics()
        else:
            statistics = self.model.generator.statistics()
            stages = statistics.stages
            for kind, fields in ((CounterMetricFamily, COUNTERS), (GaugeMetricFamily, GAUGES)):
                yield from (
                    kind(f"troupe_{name}", text, getattr(statistics, name)) for name, text in fields.items()
                )
        busy = CounterMetricFamily("troupe_busy_seconds", "Time that a stage has computed", labels=["stage"])
        memory = GaugeMetricFamily(
            "troupe_device_memory_bytes", "What a stage's device holds", labels=["stage"]
        )
        for number, stage in enumerate(stages):
            busy.add_metric([str(number)], stage.busy_seconds)
            memory.add_metric([str(number)], stage.device_memory)
        yield from (busy, memory)
