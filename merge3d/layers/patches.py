"""Similar patches of a frame go through an encoder's deep layers as one."""

import torch
from torch import Tensor
from torch.nn import functional as F

from merge3d.layers.clusters import agglomerate, least_in_each
from merge3d.layers.groups import Groups, kept_count

SHALLOW_LAYERS = 2
"""The layers that see every patch. Groups are formed on their output."""


class PatchGroups:
    """Groups of similar tokens within each frame of `x` [B, T, C], each of `size` [B, T] patches.

    The first `special` tokens stay alone. At retention 1 every method returns its input itself.
    """

    def __init__(
        self, x: Tensor, retention: float, special: int = 0, size: Tensor | None = None
    ) -> None:
        self.size = size  # [B, M]: patches per group, or None for one each
        self._group: Tensor | None = None  # [B, T]: each token's group
        count = kept_count(x.shape[1] - special, retention)
        if count == x.shape[1] - special:
            return
        size = torch.ones_like(x[..., 0], dtype=torch.float32) if size is None else size
        points = F.layer_norm(x[:, special:].float(), x.shape[-1:])  # as the next layer sees them
        cluster, centres = agglomerate(points, size[:, special:], count)
        distance = _rows(centres, cluster).sub_(points).square_().sum(-1)

        alone = torch.arange(special, device=x.device).expand(len(x), -1)
        self._group = torch.cat([alone, special + cluster], dim=1)
        self._typical = torch.cat([alone, special + least_in_each(cluster, distance, count)], dim=1)
        self._groups = Groups(self._group, special + count)
        self.size = self._groups.sum(size[..., None])[..., 0]
        self._share = size / self.spread(self.size)

    def pool(self, x: Tensor) -> Tensor:
        """Each group's mean, [B, T, C] to [B, M, C]."""
        return x if self._group is None else self._groups.sum(x, self._share.to(x.dtype))

    def typical(self, x: Tensor) -> Tensor:
        """The member nearest each group's centre, [B, T, ...] to [B, M, ...]."""
        return x if self._group is None else _rows(x, self._typical)

    def spread(self, y: Tensor) -> Tensor:
        """Each token gets its group's entry, [B, M, ...] to [B, T, ...]."""
        return y if self._group is None else _rows(y, self._group)

    def restore(self, x: Tensor, before: Tensor, after: Tensor) -> Tensor:
        """Tokens `x`, each moved as far as its group has moved."""
        return after if self._group is None else x + self.spread(after - before)


def _rows(x: Tensor, index: Tensor) -> Tensor:
    """Of each frame of `x` [B or 1, T, ...], the rows `index` [B, M]."""
    return x[torch.arange(len(x), device=x.device)[:, None], index]
