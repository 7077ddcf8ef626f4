"""Prometheus metrics. A stream's series end with it, so the stream limit bounds their number."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.registry import Collector

from tipi.serve.intake import Intake
from tipi.serve.streams import Streams

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60)


class Metrics(Collector):
    def __init__(self, streams: Streams, intake: Intake) -> None:
        self._streams, self._intake = streams, intake
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.latency = Histogram(
            "tipi_request_seconds",
            "From a request's headers to the end of its answer",
            ["route", "status"],
            buckets=_SECONDS,
            registry=self.registry,
        )

    def collect(self) -> Iterator[Metric]:
        records = [stream.record() for stream in self._streams]
        yield Gauge("tipi_queued_requests", "Requests in the queue", self._intake.queued)
        yield Counter("tipi_failed_saves", "Checkpoints not written", self._streams.failed_saves)
        yield Gauge("tipi_streams", "Streams in memory or on disk", len(records))
        yield Gauge(
            "tipi_streams_in_memory", "Streams in memory", sum(r["in_memory"] for r in records)
        )

        samples = Counter("tipi_samples", "Samples seen", labels=["stream"])
        updates = Counter("tipi_updates", "Updates made", labels=["stream"])
        skipped = Counter("tipi_skipped", "Samples not learned from", labels=["stream", "reason"])
        drift = Gauge("tipi_drift", "Drift, in standard deviations", labels=["stream"])
        mode = Gauge("tipi_mode", "1 for the stream's present mode", labels=["stream", "mode"])
        for record in records:
            name = record["name"]
            samples.add_metric([name], record["samples"])
            updates.add_metric([name], record["updates"])
            for reason, count in record["skipped"].items():
                skipped.add_metric([name, reason], count)
            if record["drift"] is not None:
                drift.add_metric([name], record["drift"])
            if record["mode"]:
                mode.add_metric([name, record["mode"]], 1)
        yield from (samples, updates, skipped, drift, mode)
