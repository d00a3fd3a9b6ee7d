"""`encoder_retention`: similar patches of a frame go through an encoder's deep layers as one."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from merge3d.layers.attention import Attention
from merge3d.layers.clusters import agglomerate
from merge3d.layers.encoding import Encoding
from merge3d.layers.groups import Groups, kept_count
from merge3d.layers.steps import Steps

SHALLOW_LAYERS = 2
"""The layers that see every patch. Groups are formed on their output."""


class PatchGroups:
    """Groups of similar patches within each frame of `x` [B, T, C].

    The first `special` tokens stay alone. At retention 1 every method returns its input itself.
    """

    def __init__(self, x: Tensor, retention: float, special: int = 0) -> None:
        self.size: Tensor | None = None  # [B, M]: patches per group
        self._group: Tensor | None = None  # [B, T]: each patch's group
        count = kept_count(x.shape[1] - special, retention)
        if count == x.shape[1] - special:
            return
        alone = torch.arange(special, device=x.device).expand(len(x), -1)
        points = F.layer_norm(x[:, special:].float(), x.shape[-1:])  # as the next layer sees them
        cluster, _ = agglomerate(points, torch.ones_like(points[..., 0]), count)
        self._group = torch.cat([alone, special + cluster], dim=1)
        groups = torch.arange(special + count, device=x.device)
        members = self._group[:, None] == groups[:, None]  # [B, M, T]
        self.size = members.sum(-1, dtype=torch.float32)
        self._first = members.view(torch.uint8).argmax(-1)
        self._groups = Groups(self._group, special + count)

    def pool(self, x: Tensor) -> Tensor:
        """Each group's mean, [B, T, C] to [B, M, C]."""
        return x if self.size is None else self._groups.mean(x)

    def pick(self, table: Tensor) -> Tensor:
        """The entry of each group's first patch, [T, ...] to [B, M, ...]."""
        return table[None] if self.size is None else table[self._first]

    def spread(self, y: Tensor) -> Tensor:
        """Each patch gets its group's entry, [B, M, ...] to [B, T, ...]."""
        if self._group is None:
            return y
        return y[torch.arange(len(y), device=y.device)[:, None], self._group]

    def restore(self, x: Tensor, y: Tensor) -> Tensor:
        """Patches `x`, each moved as far as its group moved on the way from `pool(x)` to `y`."""
        return y if self.size is None else x + self.spread(y - self.pool(x))


def run_layers(
    layers: Sequence[Callable[[Tensor], Tensor]],
    x: Tensor,
    retention: float = 1,
    special: int = 0,
    scored: bool = False,
) -> Steps[Encoding]:
    """Run transformers' layers on `x` [B, T, C]. The result is per patch, whatever was merged."""
    shallow = min(SHALLOW_LAYERS, len(layers) - 1)
    for layer in layers[:shallow]:
        x = Attention().within(layer, x)
        yield
    groups = PatchGroups(x, retention, special)
    attention = Attention(groups.size, observe=True)
    y = groups.pool(x)
    for layer in layers[shallow:]:
        y = attention.within(layer, y)
        yield
    seen = attention.encoding(y, scored).map(groups.spread)
    return Encoding(groups.restore(x, y), seen.key, seen.score)
