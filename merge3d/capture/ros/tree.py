"""The tf tree: where each of a robot's frames was, at any time."""

from typing import Any

from merge3d.capture.cameras import Matrix
from merge3d.capture.poses import IDENTITY, Track, compose, invert
from merge3d.capture.ros.recording import frame_of, stamp_of


class Tree:
    def __init__(self) -> None:
        self._links: dict[str, tuple[str, Track]] = {}  # each frame's parent
        self._odometry: dict[str, tuple[str, Track]] = {}  # for frames that tf gives none

    def add(self, message: Any, recorded: float) -> None:
        """A tf message, or odometry."""
        if hasattr(message, "pose"):
            pose = message.pose.pose
            _link(self._odometry, message, recorded, pose.position, pose.orientation)
        for each in getattr(message, "transforms", ()):
            _link(self._links, each, recorded, each.transform.translation, each.transform.rotation)

    def ancestors(self, frame: str) -> list[str]:
        """From the frame itself to its root."""
        names, links = [frame], self._odometry | self._links
        while names[-1] in links and links[names[-1]][0] not in names:
            names.append(links[names[-1]][0])
        return names

    def moves(self, frame: str, world: str) -> bool:
        return any(track.moves for side in self._path(frame, world) or () for track in side)

    def pose(self, frame: str, world: str, time: float) -> Matrix | None:
        """From `frame` to `world`, if the two are linked at that time."""
        sides = []
        for tracks in self._path(frame, world) or ():
            pose = IDENTITY
            for track in tracks:
                if not (step := track.at(time)):
                    return None
                pose = compose(step, pose)
            sides.append(pose)
        return compose(invert(sides[1]), sides[0]) if sides else None

    def _path(self, frame: str, world: str) -> list[list[Track]] | None:
        """The links from each of the two up to where they meet."""
        first, second = self.ancestors(frame), self.ancestors(world)
        if first[-1] != second[-1]:
            return None
        shared, links = set(first) & set(second), self._odometry | self._links
        return [[links[name][1] for name in own if name not in shared] for own in (first, second)]


def _link(
    links: dict[str, tuple[str, Track]], message: Any, recorded: float, place: Any, turn: Any
) -> None:
    child, parent = message.child_frame_id.lstrip("/"), frame_of(message)
    known_parent, track = links.setdefault(child, (parent, Track()))
    if parent == known_parent:
        position, quaternion = (place.x, place.y, place.z), (turn.x, turn.y, turn.z, turn.w)
        track.add(stamp_of(message, recorded), position, quaternion)
