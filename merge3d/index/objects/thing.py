"""An object that was found, with its evidence."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from merge3d.capture.depth import stored_pixels
from merge3d.capture.shapes import gap
from merge3d.capture.stored import StoredFrame
from merge3d.errors import NotFoundError
from merge3d.index.objects.joining import Joined
from merge3d.index.objects.survey import Sighting

FACTS = "id", "label", "score", "frame", "bbox_2d", "time", "seen", "point", "size", "bbox_3d"


@dataclass(frozen=True)
class Thing:
    id: str
    label: str
    score: float  # from 0 to 1: the detector's, over its best views
    frame: int  # its best view
    bbox_2d: list[float]  # there, in the pixels of the frame as it was sent
    time: float | None
    seen: list[int]  # all the views that show it
    point: list[float] | None  # its centre in the world
    size: list[float] | None  # its length, width and height
    bbox_3d: list[float] | None
    surface: np.ndarray | None = field(repr=False, compare=False)  # world points on it
    best_sightings: list[Sighting] = field(repr=False, compare=False)
    sighting_ids: frozenset[str] = field(repr=False, compare=False)  # each of which names it

    @classmethod
    def of(cls, label: str, score: float, group: Joined, frames: dict[int, StoredFrame]) -> "Thing":
        def name(sighting: Sighting) -> str:
            """It lasts as long as that frame is in the scene, under whatever index."""
            return f"{label}@{frames[sighting.frame].view_key[:4].hex()}.{sighting.number}"

        best = group.sightings[0]
        frame = frames[best.frame]
        corners = stored_pixels(frame.turn, frame.size, best.box[::2], best.box[1::2])
        box = np.sort(np.stack(corners, axis=1), axis=0).ravel().astype(float).round(1).tolist()
        place: tuple[Any, Any, Any, Any] = None, None, None, None
        if group.axes is not None:
            bounds = group.shape.in_world(group.axes)
            surface = group.points[group.shape.holds(group.points, 0.02)] @ group.axes
            place = bounds[:3], bounds[3:6], bounds, surface
        seen = sorted(group.frames)
        evidence = group.sightings[:2], frozenset(map(name, group.sightings))
        return cls(name(best), label, score, best.frame, box, frame.time, seen, *place, *evidence)

    def facts(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in FACTS}

    def points(self) -> np.ndarray:
        if self.surface is None:
            raise NotFoundError(
                f"the {self.label} is in frame {self.frame}, but has no depth there"
            )
        return self.surface

    def gap_to(self, other: "Thing") -> float:
        return gap(self.points(), other.points())
