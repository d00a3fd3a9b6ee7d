"""Measured depth as a guide: each token's place in the world."""

import torch
from torch import Tensor

from merge3d.layers.clusters import nearest
from merge3d.layers.similarity import unit
from merge3d.scene import Shape


def complete(points: Tensor, grids: list[Shape], keys: Tensor) -> Tensor:
    """[N, 3] around their centre, with no NaN.

    A token over a hole takes its nearest neighbour's place in the frame. In a frame whose pose was
    lost, it takes that of the token that looks most like it, by the tower's `keys`.
    """
    points = (points - points.nanmedian(0).values).float()
    for frame, grid in zip(points.split([r * c for r, c in grids]), grids, strict=True):
        hole = frame[:, 0].isnan()
        if hole.any() and not hole.all():
            cells = torch.cartesian_prod(*map(torch.arange, grid)).float()
            frame[hole] = frame[~hole][nearest(cells[hole], cells[~hole])]
    if (lost := points[:, 0].isnan()).any():
        directions = unit(keys - keys.mean(0)).cpu()
        points[lost] = points[~lost][nearest(directions[lost], directions[~lost])]
    return points.to(keys.device)


def spread(places: Tensor) -> Tensor:
    """The scene's size: the median distance from its centre, which far walls do not sway."""
    return places.norm(dim=1).sort().values[len(places) // 2].clamp_min(1e-3)
