"""`encoder_retention` as a budget for a scene: which frames the tower sees, and how finely.

The guide describes every token first. A frame that the others cover is left out, and each of its
tokens becomes a copy of its match in another view. Only the frames decide this, never a cache.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from merge3d.layers.linear import dot_rows
from merge3d.layers.similarity import block_rows
from merge3d.scene import Scene, Shape


class Costs(NamedTuple):
    """What a device pays for a frame at each share of its patches, and what the answer loses."""

    # In nats of KL if every frame suffered them, fitted on SmolVLM2. The shares are few, so that
    # kernels have few shapes, and so that a frame mostly has the same share in the next window.
    losses: Mapping[float, float]
    fixed: float = 0  # of a frame's work, what does not shrink with its share

    def work(self, share: float) -> float:
        """In whole frames."""
        return share and self.fixed + (1 - self.fixed) * share


_COARSE = {5 / 8: 0.005, 3 / 8: 0.036, 1 / 4: 0.07}
GROUPED = Costs({7 / 8: 0} | _COARSE, fixed=1 / 6)  # similar patches pass the deep layers as one
RESIZED = Costs({1.0: 0} | _COARSE)  # the frame is made smaller
WHOLE = Costs({1.0: 0})  # it is encoded as it is, or not at all
SMALL_SCENE = 3  # frames' work that any scene gets. So few frames are encoded exactly
LAST_WEIGHT = 3  # an answer depends about that much more on the last frame than on another
NEGLIGIBLE = 0.001  # a frame that loses less as a copy is left out, even with budget to spare
TIE_BREAK = 0.4  # the logarithm of the largest factor by which a frame's digest sways its turn
TRAVEL = 0.5  # what a match loses, in cosine, by lying a whole frame's side away


def retention_for(scene: Scene, retention: float) -> float:
    """Thinning a small scene would save little time, and cost right answers."""
    return retention if len(scene.views) - scene.whole > SMALL_SCENE else 1


def allot(
    descriptors: Tensor,
    grids: Sequence[Shape],
    digests: Sequence[str],
    retention: float,
    costs: Costs,
) -> list[float]:
    """Each frame's share, 0 if it is left out. `descriptors` [N, C] are the guide's unit vectors.

    All frames start at the top. The cut that loses least for the work it saves is made, until the
    work is no more than if every frame had the share `retention`, or than a small scene's.
    """
    count, lengths = len(grids), [rows * columns for rows, columns in grids]
    distance, owner = (
        _distances(descriptors, lengths),
        torch.repeat_interleave(torch.tensor(lengths)),
    )
    size = torch.tensor(lengths) * count / len(descriptors)  # work and losses grow with it alike
    copied = 0.25 * distance + 15 * distance**4
    weight = torch.ones(count)
    weight[-1] = LAST_WEIGHT
    # Neighbours in a pan are about equally good to leave out. Without a lasting preference among
    # them, each window would choose others than the last.
    jitter = torch.tensor([int(digest[:4], 16) / 2**15 - 1 for digest in digests])
    preference = (TIE_BREAK * jitter).exp()

    shares = torch.tensor([*costs.losses, 0])
    works = torch.tensor([costs.work(share) for share in shares.tolist()])
    losses = torch.tensor([*costs.losses.values(), 0]) * preference[:, None] ** 0.1
    losses[:, 2:] *= weight[:, None]  # not at the top: a slide would encode the last frame twice
    choice = torch.zeros(count, dtype=torch.long)
    allowed = max(count * costs.work(retention), SMALL_SCENE)
    while True:
        losses[:, -1] = preference * _leaving_out(copied, owner, weight, shares[choice] > 0)
        saved = works[choice, None] - works
        price = (losses - losses.gather(1, choice[:, None])) / saved
        price, cut = price.masked_fill(saved <= 0, torch.inf).flatten().min(0)
        over = (works[choice] * size).sum() > allowed + 1e-4
        if price.isinf() or not (over or price < NEGLIGIBLE):
            return shares[choice].tolist()
        choice[cut // len(shares)] = cut % len(shares)


def sources(descriptors: Tensor, grids: Sequence[Shape], shares: list[float]) -> Tensor:
    """For each of the N tokens, the index of the one that it copies among the encoded frames'."""
    places = [_places(grid, descriptors.device) for grid in grids]
    frames = list(zip(descriptors.split(list(map(len, places))), places, shares, strict=True))
    targets = torch.cat([own for own, _, share in frames if share])
    target_places = torch.cat([place for _, place, share in frames if share])
    found, start = [], 0
    for own, place, share in frames:
        if share:
            found.append(torch.arange(start, start := start + len(own), device=descriptors.device))
        else:  # a tower's tokens also say where they are, so a match nearby is better
            travel = torch.cdist(place, target_places).square_().mul_(TRAVEL)
            found.append(dot_rows(own, targets).sub_(travel).max(1).indices)
    return torch.cat(found)


def _places(grid: Shape, device: torch.device) -> Tensor:
    return torch.cartesian_prod(*(torch.arange(n, device=device) for n in grid)) / max(grid)


def _distances(descriptors: Tensor, lengths: list[int]) -> Tensor:
    """[N, F] on the host: from each token to its match in each frame."""
    blocks = descriptors.split(block_rows(descriptors, max(lengths)))
    cosines = [
        torch.cat([dot_rows(block, frame).amax(1) for block in blocks])
        for frame in descriptors.split(lengths)
    ]
    return (1 - torch.stack(cosines, dim=1)).cpu()


def _leaving_out(copied: Tensor, owner: Tensor, weight: Tensor, encoded: Tensor) -> Tensor:
    """[F]: the loss if a frame's own tokens, and those that copy them, take their next match."""
    loss, frames = torch.zeros_like(weight), encoded.nonzero()[:, 0]
    if len(frames) == 1:
        return loss.masked_fill(encoded, torch.inf)
    best, source = copied[:, frames].topk(2, largest=False)
    added = torch.where(encoded[owner], best[:, 1], best[:, 1] - best[:, 0])
    source = torch.where(encoded[owner], owner, frames[source[:, 0]])
    return loss.index_add(0, source, added * weight[owner]) / owner.bincount()
