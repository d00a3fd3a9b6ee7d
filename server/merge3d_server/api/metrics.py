"""Our share of /metrics: totals from this process, and the worker's as last reported."""

import asyncio
from collections.abc import Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from merge3d_server.api.intake import Intake

COUNTERS = {
    "visual_tokens_before": "Visual tokens of accepted requests, before merging.",
    "visual_tokens_after": "Visual tokens of accepted requests, after merging.",
    "frames_decoded": "Frames decoded from files.",
    "decode_cache_hits": "Frames whose file had been decoded before.",
    "frames_encoded": "Frames that went through the per-frame encoders.",
    "frame_cache_hits": "Frames of a new scene whose per-frame encoding was reused.",
    "scenes_encoded": "Scenes that went through the cross-frame stage.",
    "scene_cache_hits": "Scenes merged again with no encoder run.",
}
STAGES = ("decode", "preprocess", "2d", "3d", "merge")
WORKER_WAIT_SECONDS = 1


class Metrics(Collector):
    def __init__(self, engine: Any, intake: Intake) -> None:
        self._engine, self._intake = engine, intake
        self._worker: dict[str, float] = {}
        self._asking: asyncio.Task[None] | None = None

    async def refresh(self) -> None:
        """The worker answers between steps. A scrape does not wait out a long one."""
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._ask_worker())
        await asyncio.wait([self._asking], timeout=WORKER_WAIT_SECONDS)

    async def _ask_worker(self) -> None:
        self._worker = (await self._engine.collective_rpc("merge3d_stats"))[0]

    def collect(self) -> Iterator[Metric]:
        totals = self._intake.reader.stats.totals() | self._worker
        for name, description in COUNTERS.items():
            yield CounterMetricFamily(f"merge3d_{name}", description, totals.get(name, 0))
        seconds = CounterMetricFamily("merge3d_stage_seconds", "Time by stage.", labels=["stage"])
        for stage in STAGES:
            seconds.add_metric([stage], totals.get(f"seconds:{stage}", 0))
        yield seconds
        held = GaugeMetricFamily("merge3d_cache_bytes", "Bytes held.", labels=["cache"])
        held.add_metric(["encoder"], totals.get("bytes:encoder", 0))
        held.add_metric(["frames"], self._intake.reader.cache.nbytes)
        held.add_metric(["scenes"], self._intake.scenes.cache.nbytes)
        yield held
