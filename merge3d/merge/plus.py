"""`merge3d-plus`: K clusters that cover the scene, each replaced by a weighted blend."""

from functools import cache
from typing import NamedTuple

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
WIDE = 1024
LATENESS = 3.0  # the squared distance from its centre that a target may trade for coming last
PLACE = 0.6  # with depth: what a distance of the scene's size is


class Grouping(NamedTuple):
    sketch: int | None  # channels that stand for a token's meaning; None for all, up to `WIDE`
    # How much a 3D difference counts when a token joins a target. A semantic one counts 1.
    guided: float
    measured: float


ONE_PLACE = Grouping(SKETCH, 3, 12)
"""`merge3d-plus`: a group shows one place."""
ONE_MEANING = Grouping(None, 1, 1)
"""`merge3d-tuned`: a group may span places that look alike. That loses less, and costs more."""


def cover(signals: Signals, count: int, grouping: Grouping = ONE_PLACE) -> Plan:
    """Cluster by meaning and geometry, take a target from each cluster, and regroup around them."""
    # Tokens that stand out from the scene are costly to blur, so they get smaller clusters.
    weight = deviations(signals.fused)[1].square()
    weight = (weight / weight.mean()).nan_to_num(1).clamp_min(1e-6)
    if signals.places is None:
        geometry = _sketch(signals.features_3d, SKETCH)
    else:
        geometry = signals.places * (PLACE / spread(signals.places))
    points = torch.cat([_sketch(signals.fused, grouping.sketch), geometry], dim=1)
    (cluster,), (centres,) = agglomerate(points[None], weight[None], count)

    # Each target is typical of its cluster, and late in the prompt, where it sways answers more.
    lateness = torch.linspace(0, LATENESS, len(points), device=points.device)
    cost = centres[cluster].sub_(points).square_().sum(1) - lateness
    kept = least_in_each(cluster, cost, count).sort().values

    # Clustering lumps light tokens together from all over the scene. This sends each to a near one.
    counts = grouping.guided if signals.places is None else grouping.measured
    points[:, points.shape[1] - geometry.shape[1] :] *= counts**0.5
    assignment = nearest(points, points[kept])
    assignment[kept] = torch.arange(count, device=kept.device)
    return Plan(kept, assignment, weight)


def _sketch(features: Tensor, channels: int | None) -> Tensor:
    """Directions from the scene's mean, through a fixed random projection to so many channels."""
    if channels or features.shape[1] > WIDE:
        basis = _basis(channels or WIDE, features.shape[1], features.device)
        blocks = features.split(block_rows(features, features.shape[1]))
        features = torch.cat([dot_rows(block.float(), basis) for block in blocks])
    features = features.float()
    return F.normalize(features - features.mean(0), dim=1)


@cache
@torch.inference_mode(False)  # tuning reads it too
def _basis(channels: int, width: int, device: torch.device) -> Tensor:
    seeded = torch.Generator().manual_seed(0)
    return to_device(torch.randn(channels, width, generator=seeded), device)
