"""A merge, once decided: which tokens stay and which group each of the others joins."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class Plan:
    kept: Tensor  # [K], ascending: the tokens whose places and positions remain
    assignment: Tensor  # [N]: each token's index into `kept`, or -1 if it is dropped
    weight: Tensor | None = None  # [N]: if given, groups are blended, not target + mean of the rest

    @classmethod
    def of(cls, total: int, kept: Tensor, merges: Tensor, into: Tensor) -> Self:
        """Of `total` tokens `kept` stay, and each of `merges` joins the kept token in `into`."""
        kept = kept.sort().values
        assignment = kept.new_full((total,), -1)
        assignment[kept] = torch.arange(len(kept), device=kept.device)
        assignment[merges] = assignment[into]
        return cls(kept, assignment)

    @classmethod
    def identity(cls, total: int, device: torch.device | None = None) -> Self:
        every = torch.arange(total, device=device)
        return cls(every, every)

    def apply(self, features: Tensor) -> Tensor:
        """[N, D] to [K, D]."""
        if len(self.kept) == len(features):
            return features
        if self.weight is not None:
            return group_mean(features, self.assignment, len(self.kept))
        merges = self.assignment.index_fill(0, self.kept, -1)
        return group_mean(features, merges, len(self.kept)).add_(features[self.kept])


def group_mean(rows: Tensor, group: Tensor, groups: int) -> Tensor:
    """The mean of each group's rows, and zero for an empty one. Group -1 is left out.

    Unlike `index_add`, this sums in a fixed order on a GPU too, so every rank gets the same result.
    """
    group, order = group.sort(stable=True)
    starts = torch.searchsorted(group, torch.arange(-1, groups, device=group.device))
    return F.embedding_bag(order, rows, starts, mode="mean")[1:]
