"""Render the example scene: a few views of a furnished room, by ray casting against boxes."""

import json
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

WOOD, RED = (150, 100, 55), (195, 35, 35)
# Low corner, high corner (x right, y up, z forward, in metres) and colour.
BOXES = [
    ((-4, -0.1, -5), (4, 0, 3), (205, 180, 140)),  # floor
    ((-4, 0, 3), (4, 4, 3.1), (236, 233, 226)),  # walls
    ((-4.1, 0, -5), (-4, 4, 3), (236, 233, 226)),
    ((4, 0, -5), (4.1, 4, 3), (236, 233, 226)),
    ((-1.2, 0.1, 2), (1.2, 0.35, 2.9), RED),  # sofa
    ((-1.2, 0.1, 2.7), (1.2, 1.05, 2.95), RED),
    *[((x, 0.37, 1.97), (x + 0.77, 0.55, 2.7), (215, 50, 45)) for x in (-1.19, -0.385, 0.42)],
    *[((x, 0.05, 2), (x + 0.25, 0.75, 2.95), RED) for x in (-1.45, 1.2)],
    ((-0.7, 0.42, 0.4), (0.7, 0.48, 1.1), WOOD),  # table
    *[((x, 0, z), (x + 0.07, 0.42, z + 0.07), WOOD) for x in (-0.66, 0.59) for z in (0.44, 0.99)],
    ((-1.3, 0, 0), (1.3, 0.01, 1.6), (60, 90, 165)),  # rug
    ((-0.75, 1.4, 2.96), (0.75, 2.3, 3), (45, 35, 30)),  # picture
    ((-0.68, 1.8, 2.95), (0.68, 2.23, 3), (130, 190, 240)),
    ((-0.68, 1.47, 2.95), (0.68, 1.8, 3), (70, 150, 70)),
    ((2.2, 0, 2.94), (3.1, 2.1, 3), WOOD),  # door
    ((2.28, 1, 2.88), (2.42, 1.05, 3), (220, 200, 90)),
    ((-2.23, 0, 2.47), (-2.17, 1.5, 2.53), (40, 40, 40)),  # lamp
    ((-2.4, 0, 2.3), (-2, 0.04, 2.7), (40, 40, 40)),
    ((-2.42, 1.5, 2.28), (-1.98, 1.85, 2.72), (255, 225, 130)),
]
LIGHT = np.array([0.8, 3.6, -0.5], np.float32)


def _hit(origin, rays):
    """Each ray's distance to the nearest box, that box, and the axis of the face that it hits."""
    distance = np.full(len(rays), 50, np.float32)
    box, axis = np.ones(len(rays), int), np.ones(len(rays), int)
    for index, (low, high, _) in enumerate(BOXES):
        a, b = (np.float32(low) - origin) / rays, (np.float32(high) - origin) / rays
        entry = np.minimum(a, b)
        near, far = entry.max(1), np.maximum(a, b).min(1)
        closer = (near < far) & (near > 1e-3) & (near < distance)
        distance[closer], box[closer], axis[closer] = near[closer], index, entry[closer].argmax(1)
    return distance, box, axis


class RenderedView(NamedTuple):
    image: Image.Image
    depth: np.ndarray  # in metres
    pose: np.ndarray  # camera to world. The world's z is negated, which makes it right-handed
    intrinsics: dict[str, float]


def view(angle: float, width: int = 480, height: int = 360) -> Image.Image:
    return measure(angle, width, height).image


def measure(angle: float, width: int = 480, height: int = 360) -> RenderedView:
    eye = 3.4 * np.sin(angle), 1.5, 1.6 - 3.4 * np.cos(angle)
    return look(eye, (0, 0.85, 1.8), width, height)


def look(place, target, width: int = 480, height: int = 360) -> RenderedView:
    eye = np.float32(place)
    forward = np.float32(target) - eye
    forward /= np.linalg.norm(forward)
    right = np.cross([0, 1, 0], forward)
    right /= np.linalg.norm(right)
    v, u = (np.indices((height, width)).reshape(2, -1, 1) - [[[height / 2]], [[width / 2]]]) + 0.5
    rays = np.float32(forward + 1.3 * (u * right - v * np.cross(forward, right)) / width)

    distance, box, axis = _hit(eye, rays)
    points = eye + distance[:, None] * rays
    to_light = LIGHT - points
    facing = -np.sign(rays) * to_light / np.linalg.norm(to_light, axis=1, keepdims=True)
    lit = facing[np.arange(len(rays)), axis].clip(0) * (_hit(points, to_light)[0] > 1)
    planks = np.where(box == 0, 1 - 0.07 * (np.floor(points[:, 0] * 5) % 3), 1)
    colours = (
        np.array([colour for *_, colour in BOXES])[box] * ((0.62 + 0.45 * lit) * planks)[:, None]
    )
    image = Image.fromarray(colours.clip(0, 255).astype(np.uint8).reshape(height, width, 3))
    pose = np.eye(4)
    pose[:3] = np.stack([right, np.cross(right, forward), forward, eye], axis=1) * [[1], [1], [-1]]
    lens = {"fx": width / 1.3, "fy": width / 1.3, "cx": width / 2 - 0.5, "cy": height / 2 - 0.5}
    return RenderedView(image, distance.reshape(height, width), pose, lens)


def render(folder: Path, views: int = 4) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"view{index}.png" for index in range(views)]
    for path, angle in zip(paths, np.linspace(-0.7, 0.7, views), strict=True):
        view(angle).save(path)
    return paths


def walk(steps: int = 80) -> list[RenderedView]:
    """Along the far wall: past the lamp, the sofa with its picture, and the door."""
    places = np.linspace(-2.9, 3.2, steps)
    return [look((0.9 * x, 1.5, 0.2), (x + 0.01, 1.15, 2.9), 320, 240) for x in places]


def record(folder: Path, shots: list[RenderedView]) -> None:
    """A capture with depth and poses."""
    for index, shot in enumerate(shots):
        depth = Image.fromarray((1000 * shot.depth).round().astype(np.uint16))
        for name, image in ("frames", shot.image), ("depth", depth):
            (folder / name).mkdir(parents=True, exist_ok=True)
            image.save(folder / name / f"{index:02}.png")
    cameras = shot.intrinsics | {"camera_to_world": [shot.pose.tolist() for shot in shots]}
    (folder / "cameras.json").write_text(json.dumps(cameras))


if __name__ == "__main__":
    record(Path(sys.argv[1]), [measure(angle) for angle in np.linspace(-0.9, 0.9, 12)])
