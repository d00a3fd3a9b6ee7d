"""Which of a bag's topics hold the colour, the depth and their cameras."""

import re
from itertools import takewhile
from typing import Any, NamedTuple

from merge3d.capture.formats.reading import CaptureOptions
from merge3d.capture.ros.images import encoding_of, is_depth
from merge3d.capture.ros.recording import IMAGES, INFO, Recording, frame_of
from merge3d.errors import InputError
from merge3d.media.files import some_names

TRANSPORT = re.compile("/compressed(Depth)?$")
LISTED = 20


class Stream(NamedTuple):
    topic: str
    frame: str  # in the tf tree
    info: Any  # its CameraInfo, if the bag has one


def choose_streams(bag: Recording, options: CaptureOptions) -> tuple[Stream, Stream | None]:
    firsts = {topic: first for topic in bag.topics(*IMAGES) if (first := bag.first(topic))}
    depths = [topic for topic, first in firsts.items() if is_depth(topic, first)]
    views = [topic for topic in firsts if topic not in depths and not _paints_depth(topic)]
    in_colour = [topic for topic in views if not re.match("mono|8UC1", encoding_of(firsts[topic]))]
    colour = _one(in_colour or views, options.colour_topic, "colour", firsts)
    if not colour:
        raise InputError(f"the bag has no topic of colour images, among {_listed(firsts)}")

    # Depth that is registered to this camera is best, and then that of the same device.
    def nearness(topic: str) -> tuple[bool, int]:
        return frame_of(firsts[topic]) == frame_of(firsts[colour]), _shared(topic, colour)

    best = max(map(nearness, depths), default=None)
    depth = _one([t for t in depths if nearness(t) == best], options.depth_topic, "depth", firsts)
    infos = {topic: first for topic in bag.topics(INFO) if (first := bag.first(topic))}

    def stream(topic: str) -> Stream:
        frame = frame_of(firsts[topic])
        own = [name for name, info in infos.items() if frame_of(info) in (frame, "") or not frame]
        name = max(own, key=lambda name: _shared(name, topic), default=None)
        return Stream(topic, frame, infos[name] if name else None)

    return stream(colour), stream(depth) if depth else None


def _one(topics: list[str], chosen: str | None, kind: str, every: dict[str, Any]) -> str | None:
    if chosen:
        found = [topic for topic in every if topic.lstrip("/") == chosen.lstrip("/")]
        if not found:
            raise InputError(f"the bag has no images on {chosen:.200}, but on {_listed(every)}")
        return found[0]
    # A compressed topic shows the same as the raw one that it is named after.
    topics = [t for t in topics if not (TRANSPORT.search(t) and TRANSPORT.sub("", t) in topics)]
    if len(topics) > 1:
        raise InputError(
            f"the bag has several {kind} topics: choose one of {_listed(topics)} with "
            f"--{kind}-topic, which is {kind}_topic in the client and in a form"
        )
    return topics[0] if topics else None


def _paints_depth(topic: str) -> bool:
    return bool(
        re.search("depth|disparity|confidence", topic) and not re.search("/(rgb|colou?r)", topic)
    )


def _shared(first: str, second: str) -> int:
    """How many names at their start two topics have in common."""
    pairs = zip(first.split("/"), second.split("/"), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _listed(topics: Any) -> str:
    return some_names(list(topics), LISTED) or "none"
