"""`merge3d-plus`: K clusters that cover the scene, each replaced by a weighted blend."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

from merge3d.layers.clusters import agglomerate, least_in_each, nearest
from merge3d.layers.encoding import to_device
from merge3d.layers.linear import dot_rows
from merge3d.layers.similarity import block_rows
from merge3d.merge.places import spread
from merge3d.merge.plan import Plan, deviations
from merge3d.merge.signals import Signals

SKETCH = 256  # channels that stand for each kind of feature in comparisons
LATENESS = 3.0  # the squared distance from its centre that a target may trade for coming last
GEOMETRY = 3.0  # how much a 3D difference counts when a token joins a target; a semantic one is 1
PLACE, MEASURED = 0.6, 12.0  # with depth: what a distance of the scene's size is, and then counts


def cover(signals: Signals, count: int) -> Plan:
    """Cluster by meaning and geometry, take a target from each cluster, and regroup around them."""
    # Tokens that stand out from the scene are costly to blur, so they get smaller clusters.
    weight = deviations(signals.fused)[1].square()
    weight = (weight / weight.mean()).nan_to_num(1).clamp_min(1e-6)
    if signals.places is None:
        geometry = _sketch(signals.features_3d)
    else:
        geometry = signals.places * (PLACE / spread(signals.places))
    points = torch.cat([_sketch(signals.fused), geometry], dim=1)
    (cluster,), (centres,) = agglomerate(points[None], weight[None], count)

    # Each target is typical of its cluster, and late in the prompt, where it sways answers more.
    lateness = torch.linspace(0, LATENESS, len(points), device=points.device)
    cost = centres[cluster].sub_(points).square_().sum(1) - lateness
    kept = least_in_each(cluster, cost, count).sort().values

    # Clustering lumps light tokens together from all over the scene. This sends each to a near one.
    points[:, SKETCH:] *= (GEOMETRY if signals.places is None else MEASURED) ** 0.5
    assignment = nearest(points, points[kept])
    assignment[kept] = torch.arange(count, device=kept.device)
    return Plan(kept, assignment, weight)


def _sketch(features: Tensor) -> Tensor:
    """Directions from the scene's mean, through a fixed random projection."""
    basis = _basis(features.shape[1], features.device)
    blocks = features.split(block_rows(features, features.shape[1]))
    sketch = torch.cat([dot_rows(block.float(), basis) for block in blocks])
    return F.normalize(sketch - sketch.mean(0), dim=1)


@cache
@torch.inference_mode(False)  # tuning reads it too
def _basis(width: int, device: torch.device) -> Tensor:
    return to_device(torch.randn(SKETCH, width, generator=torch.Generator().manual_seed(0)), device)
