"""A merge, once decided: which tokens stay and which group each of the others joins."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from merge3d.layers.encoding import Tensors
from merge3d.layers.groups import Groups
from merge3d.layers.similarity import block_rows

GAIN = 0.15  # a blend of n tokens lies n ** GAIN times as far from the scene's mean as they did


@dataclass(frozen=True)
class Plan(Tensors):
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

    def plus(self, count: int) -> Self:
        """With so many further tokens, which all stay. It describes a merge, and is not applied."""
        new = torch.arange(count, device=self.kept.device)
        kept = torch.cat([self.kept, len(self.assignment) + new])
        return type(self)(kept, torch.cat([self.assignment, len(self.kept) + new]))

    def apply(self, features: Tensor) -> Tensor:
        """[N, D] to [K, D]."""
        if len(self.kept) == len(features):
            return features
        if self.weight is not None:
            return self._blend(features, self.weight)
        merges = self.assignment.index_fill(0, self.kept, -1)
        return Groups(merges, len(self.kept)).mean(features).add_(features[self.kept])

    def _blend(self, features: Tensor, weight: Tensor) -> Tensor:
        """Weighted means, moved back out: averaging pulls them towards the scene's mean."""
        centre, distance = deviations(features)
        columns = torch.stack([weight, weight * distance, torch.ones_like(weight)], dim=1)
        groups = Groups(self.assignment, len(self.kept))
        total, reach, size = groups.sum(columns).T[..., None]
        share = (weight / total[self.assignment, 0]).to(features.dtype)
        direction = F.normalize(groups.sum(features, share) - centre, dim=1)
        return torch.addcmul(centre, direction, reach / total * size**GAIN).to(features.dtype)


def deviations(features: Tensor) -> tuple[Tensor, Tensor]:
    """The mean row, and each row's distance from it, in float32."""
    blocks = features.split(block_rows(features, features.shape[1]))
    centre = torch.stack([block.float().sum(0) for block in blocks]).sum(0) / len(features)
    return centre, torch.cat([(block - centre).norm(dim=1) for block in blocks]).float()
