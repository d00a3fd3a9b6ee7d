"""`merge3d-plus`: K clusters that cover the scene, each replaced by a weighted blend."""

import torch
from torch import Tensor
from torch.nn import functional as F

from merge3d.clusters import agglomerate, squared_distances
from merge3d.linear import dot_rows
from merge3d.plan import Plan, deviations
from merge3d.signals import Signals
from merge3d.similarity import block_rows

SKETCH = 256  # channels that stand for each kind of feature in comparisons
GEOMETRY = 2.0  # how much a 3D difference counts, with a semantic one as 1
POWER = 2.0
FINAL = 3.0


def cover(signals: Signals, count: int) -> Plan:
    semantic, spatial = _sketch(signals.fused), _sketch(signals.features_3d)
    weight = deviations(signals.fused)[1] ** POWER * signals.score_2d
    weight = (weight / weight.mean()).nan_to_num(1).clamp_min(1e-6)
    points = torch.cat([semantic, spatial * GEOMETRY**0.5], dim=1)
    (cluster,), (centres,) = agglomerate(points[None], weight[None], count)

    order = (points - centres[cluster]).square().sum(1).argsort(stable=True)
    sizes = cluster.bincount()
    kept = order[cluster[order].argsort(stable=True)][sizes.cumsum(0) - sizes]
    if FINAL:
        points = torch.cat([semantic, spatial * FINAL**0.5], dim=1)
        blocks = points.split(block_rows(points, count))
        cluster = torch.cat(
            [squared_distances(b[None], points[kept][None])[0].argmin(1) for b in blocks]
        )
        cluster[kept] = torch.arange(count, device=kept.device)
    kept, order = kept.sort()
    return Plan(kept, order.argsort()[cluster], weight)


def _sketch(features: Tensor) -> Tensor:
    """Directions from the scene's mean, through a fixed random projection."""
    seeded = torch.Generator().manual_seed(0)
    basis = torch.randn(SKETCH, features.shape[1], generator=seeded).to(features.device)
    blocks = features.split(block_rows(features, features.shape[1]))
    sketch = torch.cat([dot_rows(block.float(), basis) for block in blocks])
    return F.normalize(sketch - sketch.mean(0), dim=1)
