"""What the API process can ask of a worker outside a generation request."""

from typing import Any

import torch

from merge3d.scene import Scene
from merge3d_server.job import Job


class SceneWorker:
    """Mixed into vLLM's worker. Arguments and results cross processes as plain values."""

    get_model: Any

    def merge3d_plan(self, job: str, pixels: bytes, shape: list[int]) -> list[list[int]]:
        asked = Job.model_validate_json(job)
        tensor = torch.frombuffer(bytearray(pixels), dtype=torch.uint8).view(shape)
        plan = self.get_model().encoder.merge(Scene(tensor, asked.digests), asked.options).plan
        return [plan.kept.tolist(), plan.assignment.tolist()]

    def merge3d_stats(self) -> dict[str, float]:
        encoder = self.get_model().encoder
        return encoder.stats.totals() | {"bytes:encoder": encoder.cache.nbytes}
