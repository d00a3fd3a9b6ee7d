"""A bag's colour, depth, camera_info and tf, paired by time. One image is in memory at once."""

import re
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from merge3d.capture.cameras import COEFFICIENTS, INTRINSICS, Camera
from merge3d.capture.formats.intrinsics import for_size, from_matrix
from merge3d.capture.formats.parts import Found, nearest, size_of
from merge3d.capture.formats.reading import STATE_INTRINSICS, Reading
from merge3d.capture.packed import FilePath
from merge3d.capture.ros.images import colour_file, depth_file
from merge3d.capture.ros.recording import ODOMETRY, TRANSFORMS, Recording, stamp_of
from merge3d.capture.ros.topics import Stream, choose_streams
from merge3d.capture.ros.tree import Tree
from merge3d.capture.sent import SentFile
from merge3d.errors import InputError

DEPTH_SECONDS = 0.04  # between a colour image and the depth that goes with it
FIXED = re.compile(r"(^|[/_])(map|odom|world)$")  # ROS's names for frames whose z is up
Stamps = list[tuple[float, int]]  # of a topic's messages, each with its place in the bag


def read_bag(source: FilePath, files: list[FilePath], reading: Reading) -> list[Found]:
    try:
        with ExitStack() as stack:
            return list(_frames(Recording(source, files, stack), reading))
    except (InputError, CancelledError, OSError):
        raise
    except Exception as error:  # each storage and compression has errors of its own
        raise InputError(f"the bag {source} cannot be read: {error!s:.300}") from None


def _frames(bag: Recording, reading: Reading) -> Iterator[Found]:
    colour, depth = choose_streams(bag, reading.options)
    topics = colour.topic, depth.topic if depth else ""
    tree, (colours, depths) = _survey(bag, topics, reading)
    sampled = reading.sample(colours)
    pairs = [(time, place, nearest(depths, time, DEPTH_SECONDS)) for time, place in sampled]
    wanted = {(topics[0], place) for _, place, _ in pairs}
    wanted |= {(topics[1], place) for _, _, place in pairs if place is not None}
    files = _extract(bag, topics, wanted, reading)

    world, reason = _world(tree, colour.frame, reading.options.world_frame)
    lens = _lens(colour, size_of(files[topics[0], pairs[0][1]]))
    depth_files = [path for (topic, _), path in files.items() if topic == topics[1]]
    if not depth:
        reason = "the bag has no topic of depth images"
    elif not depth_files:
        reason = f"no image of {depth.topic} is within {DEPTH_SECONDS} s of one of {colour.topic}"
    elif depth.frame not in (colour.frame, ""):
        lens = _with_sensor(lens, colour, depth, tree, pairs[len(pairs) // 2][0])
    lens = lens._replace(up="z" if FIXED.search(world) else None)
    for time, place, depth_place in pairs:
        pose = None if reason and not world else tree.pose(colour.frame, world, time)
        camera = lens._replace(pose=pose, no_metres=reason or lens.no_metres)
        picture, measured = files[topics[0], place], files.get((topics[1], depth_place))
        yield SentFile(picture, measured, camera, f"{time:.6f}.jpg", time=time)


def _survey(bag: Recording, topics: tuple[str, str], reading: Reading) -> tuple[Tree, list[Stamps]]:
    tree, stamps = Tree(), {topic: list[tuple[float, int]]() for topic in topics}
    for topic, recorded, message in bag.messages([*topics, *bag.topics(*TRANSFORMS, ODOMETRY)]):
        reading.check()
        if topic in stamps:
            stamps[topic].append((stamp_of(message, recorded), len(stamps[topic])))
        else:
            tree.add(message, recorded)
    return tree, [sorted(stamps[topic]) for topic in topics]


def _extract(
    bag: Recording, topics: tuple[str, str], wanted: set[tuple[str, int]], reading: Reading
) -> dict[tuple[str, int | None], Path]:
    files: dict[tuple[str, int | None], Path] = {}
    counts, keep_unit = Counter[str](), bool(reading.options.depth_scale)
    for topic, _, message in bag.messages(topics):
        reading.check()
        if (topic, counts[topic]) in wanted:
            content = colour_file(message) if topic == topics[0] else depth_file(message, keep_unit)
            files[topic, counts[topic]] = reading.scratch.add(content)
        counts[topic] += 1
    return files


def _world(tree: Tree, frame: str, chosen: str | None) -> tuple[str, str | None]:
    """The frame that poses are given in, or else why there are none."""
    ancestors = tree.ancestors(frame)
    world = chosen.lstrip("/") if chosen else ancestors[-1]
    if tree.ancestors(world)[-1] != ancestors[-1]:
        raise InputError(f"tf links {frame} to {', '.join(ancestors[1:])}, but not to {world:.99}")
    if chosen or FIXED.search(world) or tree.moves(frame, world):
        return world, None
    return (
        "",
        f"the bag has no poses: tf does not link {frame} to a fixed frame such as map or odom",
    )


def _lens(stream: Stream, size: tuple[int, int] | None = None) -> Camera:
    """ROS 1 has the fields' names in capitals."""
    names = ("k", "d", "p") if hasattr(stream.info, "k") else ("K", "D", "P")
    k, d, p = (list(map(float, getattr(stream.info, name, ()))) for name in names)
    if not any(k):
        cause = f"no camera_info has the intrinsics of {stream.topic}"
        return Camera(no_metres=f"{cause}: {STATE_INTRINSICS}")
    if "rect" in stream.topic:
        camera = from_matrix(p if any(p) else k)
    else:
        is_fisheye = bool(
            re.search("equidistant|fisheye|kannala", stream.info.distortion_model.lower())
        )
        order = ("k1", "k2", "k3", "k4") if is_fisheye else COEFFICIENTS
        distortion = dict(zip(order, d, strict=False))
        camera = from_matrix(k)._replace(distortion=distortion, fisheye=is_fisheye)
    stated = stream.info.width, stream.info.height
    return for_size(camera, stated, size) if size and all(stated) else camera


def _with_sensor(lens: Camera, colour: Stream, depth: Stream, tree: Tree, time: float) -> Camera:
    """For depth that a second sensor measured, and that is not registered to the colour."""
    own, offset = _lens(depth), tree.pose(depth.frame, colour.frame, time)
    if own.no_metres or not offset:
        missing = "its camera_info" if own.no_metres else f"tf from {depth.frame} to {colour.frame}"
        reason = f"{depth.topic} is not registered to the colour, and the bag lacks {missing}"
        return lens._replace(no_metres=reason)
    sensor: dict[str, Any] = dict(zip(INTRINSICS, own.intrinsics, strict=True))
    bends = {"distortion": own.distortion, "fisheye": own.fisheye}
    return lens._replace(depth_camera=sensor | bends | {"depth_to_colour": offset})
