"""How many groups a retention leaves, and each group's sum or mean."""

import math
from fractions import Fraction

import torch
from torch import Tensor
from torch.nn import functional as F


def kept_count(total: int, retention: float) -> int:
    """K = max(1, floor(r N)), on the decimal that was typed: 0.29 of 100 is 29, not 28."""
    return max(1, math.floor(Fraction(str(retention)) * total))


class Groups:
    """Rows that each belong to one of `count` groups, or to group -1, which is left out.

    Unlike `index_add`, this sums in a fixed order on a GPU too. An empty group gives zero.
    """

    def __init__(self, group: Tensor, count: int) -> None:
        """`group` is [N], or [B, T] for B sets of `count` groups each."""
        self._shape = (*group.shape[:-1], count, -1)
        if group.ndim == 2:
            group = group + count * torch.arange(len(group), device=group.device)[:, None]
            count *= len(group)
        group, self._order = group.flatten().sort(stable=True)
        self._starts = torch.searchsorted(group, torch.arange(-1, count, device=group.device))

    def sum(self, rows: Tensor, weight: Tensor | None = None) -> Tensor:
        return self._reduce(rows, "sum", None if weight is None else weight.flatten()[self._order])

    def mean(self, rows: Tensor) -> Tensor:
        return self._reduce(rows, "mean", None)

    def _reduce(self, rows: Tensor, mode: str, weight: Tensor | None) -> Tensor:
        rows = rows.flatten(0, -2)
        bags = F.embedding_bag(
            self._order, rows, self._starts, mode=mode, per_sample_weights=weight
        )
        return bags[1:].view(self._shape)
