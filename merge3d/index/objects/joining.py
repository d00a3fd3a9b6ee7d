"""Sightings in many views to objects in the world."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median

import numpy as np
from torch.nn import functional as F

from merge3d.capture.depth import Depth
from merge3d.capture.lens import pixels_of
from merge3d.capture.shapes import SLAB, Shape3D, distances, level_top, thinned
from merge3d.capture.surfaces import Surface, surface_in
from merge3d.index.objects.survey import Sighting

SAME_THING = 0.4  # of the smaller one's points, what must lie at the other
PART = 0.75  # and what must, if frames show the two in separate boxes
SAME_PLACE = 0.7  # of the smaller one's radius: two sides of a plant share a centre, and no points
VOTERS, WEAKEST = 12, 0.35  # the sightings that shape an object, and their share of its best score
IN_THE_WAY = 0.25  # metres
EDGE = 0.02  # of a picture. A box that ends within it is cut off by the picture


@dataclass(frozen=True)
class Lifted:
    sighting: Sighting
    surface: Surface
    depth: Depth
    box: np.ndarray  # in the camera's pixels


@dataclass(frozen=True)
class Joined:
    """The sightings of one object, best first, and those of them that had depth."""

    sightings: list[Sighting]
    lifted: list[Lifted]
    axes: np.ndarray | None = None

    @cached_property
    def frames(self) -> set[int]:
        return {sighting.frame for sighting in self.sightings}

    @cached_property
    def points(self) -> np.ndarray:
        """What one box took from the background lies outside of the other views' boxes."""
        assert self.axes is not None
        least = WEAKEST * self.lifted[0].sighting.score
        voters = [each for each in self.lifted[:VOTERS] if each.sighting.score >= least]
        if len(voters) == 1:
            return _without_clutter(thinned(voters[0].surface.points))
        points = thinned(np.concatenate([each.surface.points for each in voters]))
        votes = sum(_vote(each, points @ self.axes, self.axes) for each in voters)
        return _without_clutter(points[votes >= 0] if np.mean(votes >= 0) > 0.2 else points)

    @cached_property
    def shape(self) -> Shape3D:
        bases = [each.surface.base for each in self.lifted[:VOTERS]]
        seen = [base for base in bases if base is not None]
        return Shape3D.around(self.points, median(seen) if 4 * len(seen) >= len(bases) else None)

    @cached_property
    def ball(self) -> np.ndarray:
        """The centre and the radius of one around it."""
        return np.append(self.shape.centre, np.linalg.norm(self.shape.size) / 2)

    def __add__(self, other: "Joined") -> "Joined":
        sightings = sorted(self.sightings + other.sightings, key=lambda each: -each.score)
        lifted = sorted(self.lifted + other.lifted, key=lambda each: -each.sighting.score)
        return Joined(sightings, lifted, self.axes)


def join_in_world(
    sightings: Sequence[Sighting], depth_of: Callable[[int], Depth | None], axes: np.ndarray
) -> list[Joined]:
    """A sighting with no depth is left out. Two boxes in one frame are two things."""
    groups: list[Joined] = []
    for lifted in _lift_all(sightings, depth_of, axes):
        new = Joined([lifted.sighting], [lifted], axes)
        share, place = max(
            ((overlap(new, groups[i]), i) for i in _near(new, groups)), default=(0, 0)
        )
        if share < SAME_THING:
            groups.append(new)
        elif lifted.sighting.frame not in groups[place].frames:
            groups[place] += new
    # Two sides of a sofa may meet only in views that came later.
    joined: list[Joined] = []
    for group in groups:
        while same := [i for i in _near(group, joined) if _are_one(group, joined[i])]:
            group = joined.pop(same[0]) + group
        joined.append(group)
    return joined


def join_by_looks(sightings: Sequence[Sighting]) -> list[Joined]:
    """With no metres, there are as many objects as any one frame shows."""
    groups: list[Joined] = []
    for sighting in sightings:
        free = [i for i, group in enumerate(groups) if sighting.frame not in group.frames]
        if not free:
            groups.append(Joined([sighting], []))
            continue
        likeness = [
            F.cosine_similarity(groups[i].sightings[0].vector, sighting.vector, 0) for i in free
        ]
        groups[free[int(np.argmax(likeness))]] += Joined([sighting], [])
    return groups


def overlap(first: Joined, second: Joined) -> float:
    """The share of one's points that lie on the other, whichever way round is more."""
    sizes = [float(np.linalg.norm(group.shape.size)) for group in (first, second)]
    reach = float(np.clip(0.1 * min(sizes), 0.05, 0.15))

    def share(own: Joined, other: Joined) -> float:
        points = own.points[:: len(own.points) // 200 + 1]
        near = distances(points, other.points) < reach
        return float((near | other.shape.holds(points, 0)).mean())

    return max(share(first, second), share(second, first))


def _without_clutter(points: np.ndarray) -> np.ndarray:
    top = level_top(points)
    return points if top is None else points[points[:, 2] < top + SLAB]


def _near(own: Joined, groups: list[Joined]) -> list[int]:
    """The places of those that it could overlap."""
    balls = np.reshape([group.ball for group in groups], (-1, 4))
    apart = np.linalg.norm(balls[:, :3] - own.ball[:3], axis=1)
    return np.flatnonzero(apart < balls[:, 3] + own.ball[3] + 0.1).tolist()


def _are_one(first: Joined, second: Joined) -> bool:
    together = len(first.frames & second.frames) / min(len(first.frames), len(second.frames))
    if together >= 0.5:
        return overlap(first, second) >= PART
    apart = np.linalg.norm(first.shape.centre - second.shape.centre)
    in_one_place = apart < SAME_PLACE * min(first.ball[3], second.ball[3])
    return in_one_place or overlap(first, second) >= SAME_THING


def _lift_all(
    sightings: Sequence[Sighting], depth_of: Callable[[int], Depth | None], axes: np.ndarray
) -> list[Lifted]:
    """One box can hardly tell a poster from a thin plant before a wall. Most together can."""
    first = [each for s in sightings if (each := _lift(s, depth_of(s.frame), axes))]
    votes = [each.sighting.score * (1 if each.surface.is_flat else -1) for each in first[:VOTERS]]
    is_flat = sum(votes) > 0
    lifted = []
    for each in first:
        agrees = each.surface.is_flat == is_flat
        again = each if agrees else _lift(each.sighting, each.depth, axes, is_flat)
        if again or is_flat:  # a solid thing that has no points of its own had no depth
            lifted.append(again or each)
    return lifted


def _lift(
    sighting: Sighting, depth: Depth | None, axes: np.ndarray, is_flat: bool | None = None
) -> Lifted | None:
    if not depth:
        return None
    shares = np.vstack([sighting.box, sighting.others])
    corners = np.stack(depth.pixels(shares[:, ::2], shares[:, 1::2]), axis=2)
    box, *others = np.sort(corners, axis=1).reshape(-1, 4)
    surface = surface_in(depth, box, axes, others, is_flat)
    return Lifted(sighting, surface, depth, box) if surface else None


def _vote(voter: Lifted, points: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Its score for the world points in its box, and less that for the rest of its picture.

    A point in the box that is well before the thing is something that stands in the way.
    """
    camera, size = voter.depth.camera, np.array(voter.depth.size)
    pose = np.array(camera.pose)
    x, y, z = ((points - pose[:3, 3]) @ pose[:3, :3]).T
    with np.errstate(all="ignore"):
        pixels = np.stack(pixels_of(camera, x / z, y / z), axis=1)
    slack = EDGE * size
    in_box = ((pixels > voter.box[:2] - slack) & (pixels < voter.box[2:] + slack)).all(axis=1)
    nearest = ((voter.surface.points @ axes - pose[:3, 3]) @ pose[:3, 2]).min()
    in_box &= z > nearest - IN_THE_WAY
    in_view = (z > 0) & ((pixels > slack) & (pixels < size - slack)).all(axis=1)
    # What something nearer hides from this view may well belong to the object.
    is_hidden = voter.depth.at(*np.nan_to_num(pixels).T) < z - 0.1
    return voter.sighting.score * np.where(in_box & (z > 0), 1.0, -1.0 * (in_view & ~is_hidden))
