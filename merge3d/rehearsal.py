"""How much of a GPU the encoders need."""

import torch

from merge3d.backbones.backbone import Backbone
from merge3d.layers.steps import finish
from merge3d.merge.methods import merge3d
from merge3d.merge.plus import cover
from merge3d.meter import Clock, ignore

CONTEXT_BYTES = 2**30  # CUDA's own, which PyTorch does not count
PAUSED = 0.5  # of the largest scene's working memory, for scenes that have paused for smaller ones


@torch.inference_mode()
def rehearse(backbone: Backbone, frames: int) -> None:
    """Encode and merge the largest scene, with the options that take the most memory."""
    scene, clock = backbone.layout.largest_scene(frames), Clock(backbone.device, ignore)
    pixels = torch.stack(scene.views[: backbone.batch])
    work = finish(backbone.frames(pixels, 0.99, clock))[:1] * frames
    signals = finish(backbone.signals(work, 0.99, True, clock))
    for method in (merge3d, cover):
        method(signals, scene.tokens - 1).apply(signals.fused)


def gpu_bytes(backbone: Backbone, frames: int) -> int:
    """The weights, and the room that scenes of up to `frames` frames work in."""
    held = torch.cuda.memory_reserved(backbone.device)
    torch.cuda.reset_peak_memory_stats(backbone.device)
    try:
        rehearse(backbone, frames)
    except torch.OutOfMemoryError as error:
        raise MemoryError(f"{frames} frames do not fit this GPU: lower --max-frames") from error
    working = torch.cuda.max_memory_reserved(backbone.device) - held
    return CONTEXT_BYTES + held + int((1 + PAUSED) * working)
