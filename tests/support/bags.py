"""The room of `kinds`, recorded by a robot."""

import io
import struct

import numpy as np
from PIL import Image
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from merge3d.capture.slips import OPTICAL
from tests.support import kinds

START = 1_700_000_000
MOUNT = OPTICAL + np.outer([0.1, 0, 0.4, 0], [0, 0, 0, 1])  # the colour camera, on the robot
BESIDE = np.eye(4) + np.outer([-0.05, 0, 0, 0], [0, 0, 0, 1])  # the depth sensor, from there
SENSOR = kinds.Lens(200, 120, 120, 120, 99.5, 59.5)


class Bag:
    """The path's suffix chooses the storage: .bag, .mcap or none."""

    def __init__(self, path):
        self.is_ros1 = path.suffix == ".bag"
        self.store = get_typestore(Stores.ROS1_NOETIC if self.is_ros1 else Stores.LATEST)
        if self.is_ros1:
            fields = "geometry_msgs/TransformStamped[] transforms"
            self.store.register(get_types_from_msg(fields, "tf2_msgs/msg/TFMessage"))
            self.writer = rosbag1.Writer(path)
        else:
            plugin = rosbag2.StoragePlugin["MCAP" if path.suffix == ".mcap" else "SQLITE3"]
            self.writer = rosbag2.Writer(path, version=9, storage_plugin=plugin)
        self.connections = {}

    def make(self, name, *values, **named):
        return self.store.types[name.replace("/", "/msg/")](*values, **named)

    def header(self, time, frame):
        stamp = self.make("builtin_interfaces/Time", START + int(time), int(time % 1 * 1e9))
        return self.make("std_msgs/Header", *[0] * self.is_ros1, stamp, frame)

    def write(self, topic, time, message):
        kind = message.__msgtype__
        if topic not in self.connections:
            self.connections[topic] = self.writer.add_connection(topic, kind, typestore=self.store)
        serialise = self.store.serialize_ros1 if self.is_ros1 else self.store.serialize_cdr
        late = int((START + time + 0.2) * 1e9)  # it is recorded after it was measured
        self.writer.write(self.connections[topic], late, serialise(message, kind))

    def image(self, topic, time, frame, pixels, encoding):
        height, width = pixels.shape[:2]
        padded = np.pad(pixels.reshape(height, -1).view(np.uint8), [(0, 0), (0, 4)])
        facts = height, width, encoding, 0, padded.shape[1], padded.ravel()
        self.write(topic, time, self.make("sensor_msgs/Image", self.header(time, frame), *facts))

    def compressed(self, topic, time, frame, image, format, start=b""):
        image.save(file := io.BytesIO(), "PNG")
        data = np.frombuffer(start + file.getvalue(), np.uint8)
        header = self.header(time, frame)
        self.write(topic, time, self.make("sensor_msgs/CompressedImage", header, format, data))

    def info(self, topic, frame, lens):
        matrices = np.zeros(5), lens.matrix().ravel(), np.eye(3).ravel(), lens.matrix(4)[:3].ravel()
        whole = self.make("sensor_msgs/RegionOfInterest", 0, 0, 0, 0, False)
        facts = self.header(0, frame), lens.h, lens.w, "plumb_bob", *matrices, 0, 0, whole
        self.write(topic, 0, self.make("sensor_msgs/CameraInfo", *facts))

    def link(self, topic, time, parent, child, pose):
        turn = kinds.quaternion(pose) if pose[:3, :3].trace() < 3 - 1e-9 else (0, 0, 0, 1)
        place = self.make("geometry_msgs/Vector3", *pose[:3, 3])
        turn = self.make("geometry_msgs/Quaternion", *turn)
        moved = self.make("geometry_msgs/Transform", place, turn)
        link = self.make("geometry_msgs/TransformStamped", self.header(time, parent), child, moved)
        self.write(topic, time, self.make("tf2_msgs/TFMessage", [link]))


def record(path, depth="16UC1", cameras=("/front",), tracked=True, repeats=1):
    """`depth` is an encoding, "compressed" for inverse floats, or "raw" for a second sensor's."""
    bag, lens = Bag(path), kinds.SMALL
    depth_frame, depth_lens = ("sensor", SENSOR) if depth == "raw" else ("optical", lens)
    shots = []
    for pose in kinds.POSES:
        metres = kinds.view(depth_lens, pose @ BESIDE if depth == "raw" else pose)[0]
        shots.append((pose, kinds.picture(lens, pose), metres))
    with bag.writer:
        bag.link("/tf_static", 0, "base_link", "optical", MOUNT)
        bag.link("/tf_static", 0, "optical", "sensor", BESIDE)
        for camera in cameras:
            bag.info(f"{camera}/color/camera_info", "optical", lens)
            bag.info(f"{camera}/depth/camera_info", depth_frame, depth_lens)
        for index, (pose, picture, metres) in enumerate(shots * repeats):
            time = 1 + index / 2
            for lag in (-0.1, 0.1) if tracked else ():  # the frame's pose lies between two
                base = pose @ np.linalg.inv(MOUNT)
                base[0, 3] += lag
                bag.link("/tf", time + lag, "/odom", "base_link", base)
            for camera in cameras:
                colour, measured = f"{camera}/color/image_raw", f"{camera}/depth/image_raw"
                if depth == "compressed":
                    bag.compressed(f"{colour}/compressed", time, "optical", picture, "rgb8; png")
                    inverse = Image.fromarray((10100 / metres - 1009).round().astype(np.uint16))
                    facts = (
                        inverse,
                        "32FC1; compressedDepth png",
                        struct.pack("<iff", 0, 10100, -1009),
                    )
                    bag.compressed(f"{measured}/compressedDepth", time, depth_frame, *facts)
                    continue
                bag.image(colour, time, "optical", np.asarray(picture)[..., ::-1].copy(), "bgr8")
                if depth == "32FC1":
                    bag.image(measured, time + 0.01, depth_frame, metres.astype("<f4"), depth)
                else:
                    units = (1000 * metres).round().astype("<u2")
                    bag.image(measured, time + 0.01, depth_frame, units, "16UC1")
    return path
