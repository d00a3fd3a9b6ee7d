"""`merge3d-tuned`: a small network that weighs each group's members and corrects their blend."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn
from torch.nn import functional as F

from merge3d.errors import CheckpointError
from merge3d.layers.groups import Groups
from merge3d.layers.later import now
from merge3d.merge.plan import Plan, deviations
from merge3d.merge.signals import Signals

FORMAT = 1
HIDDEN = 128
FAINT = 0.25  # scales what only a few examples teach, so that their noise adds little
_TOKEN_FACTS, _GROUP_FACTS = 5, 9


class Merger(nn.Module):
    """Untrained, it blends a plan's groups as `merge3d-plus` does."""

    def __init__(self, width: int, model: str, fingerprint: str) -> None:
        super().__init__()
        self.model, self.fingerprint = model, fingerprint
        self.read = nn.Linear(width + _GROUP_FACTS, HIDDEN)
        self.write = nn.Parameter(torch.zeros(HIDDEN, width))
        self.shift = nn.Parameter(torch.zeros(_GROUP_FACTS, width))
        self.gains = nn.Parameter(torch.zeros(_GROUP_FACTS, 3))
        self.weigh = nn.Parameter(torch.zeros(_TOKEN_FACTS))
        self.notice = nn.Parameter(torch.zeros(width))

    def forward(self, signals: Signals, plan: Plan) -> Tensor:
        x, total, count = signals.fused.float(), len(signals.fused), len(plan.kept)
        if count == total and signals.shares is None:
            return signals.fused
        centre, distance = deviations(x)
        scale = (distance.mean() / x.shape[1] ** 0.5).clamp_min(1e-6)
        late = torch.linspace(-1, 1, total, device=x.device)
        coarse = torch.zeros_like(late) if signals.shares is None else 1 - signals.shares
        blend = x
        if plan.weight is not None:
            target = torch.zeros_like(late).index_fill(0, plan.kept, 1)
            score = now(signals.score_2d).clamp_min(1e-12).log()
            facts = [plan.weight.log() / 2, late, target, score - score.mean(), coarse]
            sway = torch.stack(facts, dim=1) @ self.weigh + (x - centre) @ self.notice / scale
            blend = replace(plan, weight=plan.weight * sway.clamp(-8, 8).exp()).apply(x)

        groups = Groups(plan.assignment, count)
        size = groups.sum(torch.ones_like(late)[:, None])[:, 0]
        reach, middle, rough = groups.mean(torch.stack([distance, late, coarse], dim=1)).T
        spread = 1 - (groups.mean(x) - centre).norm(dim=1) / reach.clamp_min(1e-6)
        depth = torch.full_like(size, math.log(total / count))
        place = late[plan.kept]
        facts = [depth.clamp_max(1) ** 2, depth / 2, size.log() / 2, 3 * spread, FAINT * rough]
        facts += [depth * place / 2, depth * (place - middle), depth * place.clamp_min(0) ** 4]
        known = torch.stack(
            [*facts, torch.full_like(size, FAINT * (signals.shares is not None))], dim=1
        )

        own = blend - centre
        hidden = F.gelu(self.read(torch.cat([own / scale, known], dim=1)))
        strength = (depth.clamp_max(2) / 2 + known[:, -1] / 2)[:, None]
        directions = torch.stack([own, centre.expand_as(own), x[plan.kept] - blend], dim=1)
        change = scale * (known @ self.shift + strength * (hidden @ self.write))
        change = change + ((known @ self.gains)[..., None] * directions).sum(1)
        return (blend + change).to(signals.fused.dtype)

    def save(self, path: Path) -> None:
        """The file is replaced whole, or not at all."""
        facts = {
            "merge3d_format": str(FORMAT),
            "model": self.model,
            "fingerprint": self.fingerprint,
        }
        partial = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            with partial.open("wb") as file:
                file.write(save({k: x.cpu() for k, x in self.state_dict().items()}, facts))
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: str | Path, fingerprint: str) -> Self:
        try:
            with safe_open(path, "pt") as file:
                facts, state = file.metadata() or {}, {k: file.get_tensor(k) for k in file.keys()}  # noqa: SIM118
            if (version := int(facts["merge3d_format"])) > FORMAT:
                raise CheckpointError(f"{path} is in format {version}, from a later release")
            if facts["fingerprint"] != fingerprint:
                raise CheckpointError(
                    f"{path} was tuned for another model, {facts['model']}: run `merge3d tune`"
                )
            merger = cls(len(state["notice"]), facts["model"], fingerprint)
            merger.load_state_dict(state)
        except (SafetensorError, KeyError, RuntimeError):
            raise CheckpointError(f"{path} is not a whole file from `merge3d tune`") from None
        return merger.requires_grad_(False)
