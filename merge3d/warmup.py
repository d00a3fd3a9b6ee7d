"""An encoder's start: every kernel is made ready, and its need for GPU memory is measured."""

import torch

from merge3d.backbones.backbone import Backbone
from merge3d.layers.encoding import stack_frames
from merge3d.layers.later import now
from merge3d.layers.steps import finish
from merge3d.merge.methods import merge3d
from merge3d.merge.plus import cover
from merge3d.merge.signals import Signals

CONTEXT_BYTES = 2**30  # CUDA's own, which PyTorch does not count
PAUSED = 0.5  # of the largest scene's working memory, for scenes that have paused for smaller ones


@torch.inference_mode()
def warm_up(backbone: Backbone, frames: int) -> None:
    """Encode and merge the largest scene of so many frames, at each share."""
    scene, geometry = backbone.layout.largest_scene(frames), backbone.geometry
    pixels = stack_frames([view.to(backbone.device) for view in scene.views[: backbone.batch]])

    def for_all(x: torch.Tensor) -> torch.Tensor:
        return torch.cat([x[:1]] * frames)

    for share in {1, *backbone.tower.costs.losses}:
        seen = finish(backbone.tower(pixels, share)).map(lambda x: for_all(x).flatten(0, 1))
    for retention in (1, 0.5, 0.99):
        states = [finish(geometry.embed(pixels, scene.grids[0], retention))[0]] * frames
        guide = finish(geometry(states, scene.grids, retention, True))
    signals = Signals(
        seen.features, now(seen.score), seen.key, guide.features, guide.score, guide.key
    )
    for method in (merge3d, cover):
        method(signals, scene.tokens - 1).apply(signals.fused)


def gpu_bytes(backbone: Backbone, frames: int) -> int:
    """The weights, and the room that scenes of up to `frames` frames work in."""
    held = torch.cuda.memory_reserved(backbone.device)
    torch.cuda.reset_peak_memory_stats(backbone.device)
    try:
        warm_up(backbone, frames)
    except torch.OutOfMemoryError as error:
        raise MemoryError(f"{frames} frames do not fit this GPU: lower --max-frames") from error
    working = torch.cuda.max_memory_reserved(backbone.device) - held
    return CONTEXT_BYTES + held + int((1 + PAUSED) * working)
