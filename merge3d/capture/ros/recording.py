"""A bag's messages, from either version of ROS."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from merge3d.capture.packed import FilePath, on_disk
from merge3d.errors import InputError

IMAGES = "sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage"
INFO, ODOMETRY = "sensor_msgs/msg/CameraInfo", "nav_msgs/msg/Odometry"
TRANSFORMS = "tf2_msgs/msg/TFMessage", "tf/msg/tfMessage"


class Recording:
    """Messages are read by the standard definitions. A bag's own would be compiled and run."""

    def __init__(self, source: FilePath, files: list[FilePath], stack: ExitStack) -> None:
        # Only metadata.yaml says how a folder's files are compressed, but it names paths.
        if isinstance(source, Path) and (source / "metadata.yaml").is_file():
            paths = [source]
        elif not (paths := list(map(on_disk, files))):
            raise InputError(f"{source} is a compressed bag: unpack it, and give its folder")
        self._is_ros1 = paths[0].suffix.lower() == ".bag" and paths[0].is_file()
        kind = rosbag1.Reader if self._is_ros1 else rosbag2.Reader
        self._readers: list[Any] = [stack.enter_context(kind(path)) for path in paths]
        connections = (each for reader in self._readers for each in reader.connections)
        self._types = {each.topic: each.msgtype for each in connections}

    def topics(self, *types: str) -> list[str]:
        return sorted(topic for topic, kind in self._types.items() if kind in types)

    def first(self, topic: str) -> Any:
        return next((message for _, _, message in self.messages([topic])), None)

    def messages(self, topics: Iterable[str | None]) -> Iterator[tuple[str, float, Any]]:
        """Each with its topic, and the seconds at which it was recorded."""
        store, wanted = _definitions(self._is_ros1), set(topics)
        parse = store.deserialize_ros1 if self._is_ros1 else store.deserialize_cdr
        for reader in self._readers:
            connections = [each for each in reader.connections if each.topic in wanted]
            for connection, nanoseconds, raw in reader.messages(connections) if connections else ():
                yield connection.topic, nanoseconds / 1e9, parse(raw, connection.msgtype)


def stamp_of(message: Any, recorded: float) -> float:
    """When it was measured, if its sender said so."""
    stamp = message.header.stamp
    return stamp.sec + stamp.nanosec / 1e9 or recorded


def frame_of(message: Any) -> str:
    return message.header.frame_id.lstrip("/")


@cache
def _definitions(is_ros1: bool) -> Any:
    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.LATEST)
    for name in set(TRANSFORMS) - store.types.keys():
        store.register(get_types_from_msg("geometry_msgs/TransformStamped[] transforms", name))
    return store
