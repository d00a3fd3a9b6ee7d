"""Ward's clustering in rounds: many pairs join at once, so no step loops over tokens."""

import torch
from torch import Tensor

from merge3d.layers.groups import Groups
from merge3d.layers.linear import dot_rows
from merge3d.layers.similarity import block_rows

ROUND_SHARE = 0.2  # of the clusters, how many join another in one round


def agglomerate(x: Tensor, weight: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Cluster each of B sets of points `x` [B, T, C], which have positive `weight` [B, T].

    Returns each point's cluster [B, T], and the `count` weighted centres [B, count, C].
    """
    cluster = torch.arange(x.shape[1], device=x.device).expand(len(x), -1)
    while (length := x.shape[1]) > count:
        # As in ToMe, even clusters propose to odd ones, and the cheapest proposals go ahead.
        leaving = min(length - count, max(1, int(length * ROUND_SHARE)))
        cost, partner = _cheapest(x[:, ::2], weight[:, ::2], x[:, 1::2], weight[:, 1::2])
        chosen = cost.argsort(stable=True)[:, :leaving]
        stays = torch.ones_like(weight, dtype=torch.bool).scatter_(1, 2 * chosen, False)
        index = stays.cumsum(1) - 1
        index.scatter_(1, 2 * chosen, index.gather(1, 2 * partner.gather(1, chosen) + 1))
        cluster = index.gather(1, cluster)

        groups = Groups(index, length - leaving)
        totals = groups.sum(weight[..., None])
        x, weight = groups.sum(x, weight) / totals, totals[..., 0]
    return cluster, x


def least_in_each(cluster: Tensor, cost: Tensor, count: int) -> Tensor:
    """The member of least `cost` in each of `count` clusters, [..., T] to [..., count]."""
    order = cost.argsort(stable=True)
    ranked, again = cluster.gather(-1, order).sort(stable=True)
    every = torch.arange(count, device=cost.device).repeat(*cost.shape[:-1], 1)
    return order.gather(-1, again.gather(-1, torch.searchsorted(ranked, every)))


def nearest(points: Tensor, targets: Tensor) -> Tensor:
    """For each of `points` [N, C], the index of the closest of `targets` [K, C]."""
    blocks = points.split(block_rows(points, len(targets)))
    return torch.cat([_squared_distances(x[None], targets[None])[0].min(1).indices for x in blocks])


def _squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """[B, I, C] and [B, J, C] to [B, I, J]."""
    dots = dot_rows(a[0], b[0])[None] if len(a) == 1 else a @ b.mT
    return dots.mul_(-2).add_(a.square().sum(-1)[:, :, None]).add_(b.square().sum(-1)[:, None])


def _cheapest(a: Tensor, weight_a: Tensor, b: Tensor, weight_b: Tensor) -> tuple[Tensor, Tensor]:
    """For each of `a`, the least growth in squared error from joining one of `b`, and which."""
    b, rows = b.contiguous(), block_rows(a, len(b) * b.shape[1])
    best = [
        _squared_distances(some, b).div_(1 / weight[:, :, None] + 1 / weight_b[:, None]).min(-1)
        for some, weight in zip(a.split(rows, 1), weight_a.split(rows, 1), strict=True)
    ]
    return torch.cat([x.values for x in best], 1), torch.cat([x.indices for x in best], 1)
