"""A scene as the detector has described it, and the boxes in it that match a text."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_area, box_convert, box_iou

from merge3d.capture.overlap import Views, in_sight, views_of
from merge3d.capture.stored import StoredFrame

LEAST_SCORE, OF_THE_BEST = 0.02, 0.15  # of a box that is considered
SIGHTINGS, SIGHTINGS_A_VIEW = 120, 2  # that a query follows up: the best ones
IN_REACH = 12  # metres, within which a view may be expected to show a thing
OTHER_SCORE, OTHER_SIZE = 0.1, 0.5  # what makes a box another, smaller thing
SAME_BOX, WITHIN = 0.5, 0.92  # an overlap over the union, and over the smaller box


class Sighting(NamedTuple):
    """One box in one frame."""

    frame: int  # in the scene
    number: int  # among the frame's boxes
    score: float
    box: np.ndarray  # [x1, y1, x2, y2] as shares of the upright picture
    vector: Tensor
    others: np.ndarray  # the boxes of smaller things that overlap it


@dataclass(frozen=True)
class Survey:
    frames: dict[int, StoredFrame]  # the views
    vectors: Tensor  # [views, BOXES, D + 1] in float16
    boxes: Tensor  # [views, BOXES, 4]
    axes: np.ndarray | None  # level ones, if the scene has metres
    named: Tensor  # [views, BOXES]: each one's best score for any word of the list

    @classmethod
    def of(
        cls,
        frames: dict[int, StoredFrame],
        rows: Tensor,
        padded: bool,
        axes: np.ndarray | None,
        words: Tensor,
    ) -> "Survey":
        boxes = box_convert(rows[..., -4:].float(), "cxcywh", "xyxy")
        if padded:
            sizes = torch.tensor([frame.size for frame in frames.values()])
            boxes *= (sizes.amax(1, keepdim=True) / sizes).repeat(1, 2)[:, None]
        survey = cls(frames, rows[..., :-4], boxes.clamp(0, 1), axes, torch.empty(0))
        return replace(survey, named=survey.scores(words).amax(dim=2))

    @property
    def nbytes(self) -> int:
        return self.vectors.nbytes + self.boxes.nbytes + 2**13 * len(self.frames)

    def scores(self, texts: Tensor) -> Tensor:
        """[views, BOXES, texts]"""
        logits = torch.cat([some.float() @ texts.T for some in self.vectors.split(32)])
        return logits.sigmoid() * (box_area(self.boxes) > 0)[..., None]

    def sightings(self, scores: Tensor) -> list[Sighting]:
        """Best first. `scores` is [views, BOXES]."""
        least = max(LEAST_SCORE, OF_THE_BEST * float(scores.max()))
        most = SIGHTINGS + SIGHTINGS_A_VIEW * len(self.frames)
        best = scores.flatten().topk(min(4 * most, scores.numel())).values
        wanted = scores >= max(least, float(best[-1]))
        found, indices = [], list(self.frames)
        for view in wanted.any(dim=1).nonzero()[:, 0].tolist():
            numbers = wanted[view].nonzero()[:, 0]
            numbers = numbers[scores[view, numbers].argsort(descending=True, stable=True)]
            for number in numbers[_distinct(self.boxes[view, numbers])].tolist():
                box, vector = self.boxes[view, number].numpy(), self.vectors[view, number]
                score = float(scores[view, number])
                others = self._others(view, number, scores[view])
                found.append(Sighting(indices[view], number, score, box, vector.float(), others))
        return sorted(found, key=lambda sighting: -sighting.score)[:most]

    def times_missed(self, points: np.ndarray, found_in: set[int]) -> int:
        """How many other views plainly show these points, which are in the level axes."""
        indices, views = self._measured
        if views is None:
            return 0
        points = points @ self.axes
        near = np.linalg.norm(views.pose[:, :3, 3] - points[0], axis=1) < IN_REACH
        showing = indices[near][in_sight(Views(*(part[near] for part in views)), points)]
        return len(set(showing.tolist()) - found_in)

    @cached_property
    def _measured(self) -> tuple[np.ndarray, Views | None]:
        frames = {i: frame for i, frame in self.frames.items() if frame.voxels and frame.coarse}
        return np.array(list(frames)), views_of(list(frames.values())) if frames else None

    def _others(self, view: int, number: int, scores: Tensor) -> np.ndarray:
        boxes, named = self.boxes[view], self.named[view]
        is_thing = (named > OTHER_SCORE) & (named > 2 * scores)
        is_smaller = box_area(boxes) < OTHER_SIZE * box_area(boxes)[number]
        return boxes[is_thing & is_smaller].numpy()


def _distinct(boxes: Tensor) -> list[int]:
    """Without those that repeat a better box, are a part of it, or are a group around it."""
    areas, overlap = box_area(boxes), box_iou(boxes, boxes)
    shared = overlap * (areas[:, None] + areas) / (1 + overlap)
    clash = (
        (overlap > SAME_BOX) | (shared > WITHIN * torch.minimum(areas[:, None], areas))
    ).numpy()
    kept: list[int] = []
    for index in range(len(boxes)):
        if not clash[index, kept].any():
            kept.append(index)
    return kept
