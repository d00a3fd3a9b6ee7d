"""The paper's four ways to choose K tokens and group the rest. Ties go to the lower index."""

from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from merge3d.layers.encoding import to_device
from merge3d.layers.groups import kept_count
from merge3d.layers.later import now
from merge3d.layers.similarity import block_rows, cosines
from merge3d.merge.places import spread
from merge3d.merge.plan import Plan
from merge3d.merge.plus import ONE_MEANING, cover
from merge3d.merge.signals import Signals

if TYPE_CHECKING:
    from merge3d.options import Options

EPSILON = 1e-6
HELD_BYTES = 2**26  # spatial similarities kept between the two passes; the rest are recomputed


def decide(signals: Signals, options: "Options") -> Plan:
    total = len(signals.fused)
    count = kept_count(total, options.retention)
    if count == total:
        return Plan.identity(total, signals.fused.device)
    match options.method:
        case "merge3d":
            return merge3d(signals, count)
        case "visionzip-2d":
            return visionzip(now(signals.score_2d), signals.key_2d, count)
        case "visionzip-3d":
            assert signals.score_3d is not None, "encode the scene with the same options"
            return visionzip(signals.score_3d, signals.key_3d, count)
        case "randomzip":
            return randomzip(signals.key_2d, count, options.seed)
        case "merge3d-plus":
            return cover(signals, count)
        case "merge3d-tuned":
            return cover(signals, count, ONE_MEANING)


def merge3d(signals: Signals, count: int) -> Plan:
    """Targets by 2D attention. The others join the target of highest semantic x spatial cosine."""
    targets, merges = _split(_ranking(now(signals.score_2d)), count)
    width = max(count, signals.features_3d.shape[1])
    blocks = merges.split(block_rows(merges, width))

    # The spatial similarity is scaled by its extremes over all blocks, which takes a first pass.
    held: list[Tensor] = []
    extremes: list[Tensor] = []
    for spatial in _spatial(signals, blocks, targets):
        extremes += spatial.aminmax()
        if len(held) < HELD_BYTES // (4 * len(blocks[0]) * count):
            held.append(spatial)
    low, high = torch.stack(extremes).aminmax()

    spatials = chain(held, _spatial(signals, blocks[len(held) :], targets))
    best = []
    for semantic, spatial in zip(cosines(signals.key_2d, blocks, targets), spatials, strict=True):
        hybrid = semantic.mul_(spatial.sub_(low).div_(high - low + EPSILON))
        best.append(hybrid.max(dim=1).indices)
    return Plan.of(len(signals.fused), targets, merges, targets[torch.cat(best)])


def _spatial(signals: Signals, blocks: tuple[Tensor, ...], targets: Tensor) -> Iterator[Tensor]:
    """The cosine of 3D features, or with measured depth a closeness that falls with distance."""
    if signals.places is None:
        return cosines(signals.features_3d, blocks, targets)
    places = signals.places / spread(signals.places)
    return (torch.cdist(places[block], places[targets]).neg_().exp_() for block in blocks)


def visionzip(score: Tensor, key: Tensor, count: int) -> Plan:
    """Dominant tokens by attention, and contextual targets at a fixed stride through the rest."""
    contextual = _contextual_count(count)
    dominant, rest = _split(_ranking(score), count - contextual)
    others = torch.ones_like(rest)
    others[:: len(rest) // max(contextual, 1)][:contextual].zero_()
    return _zip(key, dominant, *_split(rest[others.argsort(stable=True)], contextual))


def randomzip(key: Tensor, count: int, seed: int) -> Plan:
    """VisionZip with dominant tokens and targets drawn at random, alike on every device."""
    order = torch.randperm(len(key), generator=torch.Generator().manual_seed(seed))
    order = to_device(order, key.device)
    dominant, rest = order.tensor_split([count - _contextual_count(count)])
    return _zip(key, dominant, *_split(rest, _contextual_count(count)))


def _zip(key: Tensor, dominant: Tensor, targets: Tensor, merges: Tensor) -> Plan:
    kept = torch.cat([dominant, targets])
    if len(targets) == 0:  # nothing to merge into: the rest are dropped
        return Plan.of(len(key), kept, targets, targets)
    blocks = merges.split(block_rows(merges, len(targets)))
    best = [semantic.max(dim=1).indices for semantic in cosines(key, blocks, targets)]
    return Plan.of(len(key), kept, merges, targets[torch.cat(best)])


def _contextual_count(count: int) -> int:
    return count * 10 // 64  # VisionZip's split of 54 dominant and 10 contextual tokens


def _ranking(score: Tensor) -> Tensor:
    return score.argsort(descending=True, stable=True)


def _split(order: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The first `count` tokens and the rest, each in ascending order."""
    return order[:count].sort().values, order[count:].sort().values
