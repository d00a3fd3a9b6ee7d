"""The example room, written in each format of capture."""

import json
from functools import cache

import numpy as np
from PIL import Image

from examples.room import measure

ANGLES = -0.6, 0.1, 0.7
DOOR = 2.65, 1.2, -2.94  # a point on its face, in the world


@cache
def views(width=160, height=120):
    return [measure(angle, width, height) for angle in ANGLES]


def cameras(shots):
    return shots[0].intrinsics | {"camera_to_world": [shot.pose.tolist() for shot in shots]}


def project(shot, point):
    x, y, z, _ = np.linalg.solve(shot.pose, [*point, 1])
    lens = shot.intrinsics
    return [lens["cx"] + lens["fx"] * x / z, lens["cy"] + lens["fy"] * y / z]


def depth_image(shot, per_metre=1000):
    return Image.fromarray((shot.depth * per_metre).round().astype(np.uint16))


def _save(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def _matrix(path, matrix):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, matrix, delimiter="\t", newline="\t\r\n")


def _lens(shot, side):
    lens, matrix = shot.intrinsics, np.eye(side)
    matrix[:2, :3] = [[lens["fx"], 0, lens["cx"]], [0, lens["fy"], lens["cy"]]]
    return matrix


def native(folder, shots):
    for index, shot in enumerate(shots):
        _save(shot.image, folder / f"frames/{index}.png")
        _save(depth_image(shot), folder / f"depth/{index}.png")
    (folder / "cameras.json").write_text(json.dumps(cameras(shots)), encoding="utf-8-sig")


def nerfstudio(folder, shots):
    """Stated at twice the images' size, as beside its folders of reduced images."""
    frames, lens = [], shots[0].intrinsics
    for index, shot in reversed(list(enumerate(shots))):
        frame = {"file_path": f"./images/{index}.png", "depth_file_path": f"depth/{index}.png"}
        _save(shot.image, folder / frame["file_path"])
        _save(depth_image(shot), folder / frame["depth_file_path"])
        frames.append(frame | {"transform_matrix": (shot.pose * [1, -1, -1, 1]).tolist()})
    shared = {
        "fl_x": lens["fx"],
        "fl_y": lens["fy"],
        "cx": lens["cx"] + 0.5,
        "cy": lens["cy"] + 0.5,
    }
    shared |= {"w": shot.image.width, "h": shot.image.height}
    content = {name: 2 * value for name, value in shared.items()} | {"frames": frames}
    (folder / "transforms.json").write_text(json.dumps(content))


def scannet(folder, shots):
    for index, shot in enumerate(shots):
        _save(shot.image, folder / f"color/{5 * index}.png")
        _save(depth_image(shot), folder / f"depth/{5 * index}.png")
        _matrix(folder / f"pose/{5 * index}.txt", shot.pose)
    _matrix(folder / "intrinsic/intrinsic_color.txt", _lens(shot, 4))


def seven_scenes(folder, shots):
    for index, shot in enumerate(shots):
        _save(shot.image, folder / f"frame-{index:06}.color.png")
        _save(depth_image(shot), folder / f"frame-{index:06}.depth.png")
        _matrix(folder / f"frame-{index:06}.pose.txt", shot.pose)
    _matrix(folder / "camera-intrinsics.txt", _lens(shot, 3))


def tum(folder, shots):
    logs = {name: ["# a comment"] for name in ("rgb", "depth", "groundtruth")}
    for index, shot in enumerate(shots):
        for name, lag, image in ("rgb", 0, shot.image), ("depth", 0.015, depth_image(shot, 5000)):
            time = f"{1305031102 + index / 10 + lag:.6f}"
            _save(image, folder / f"{name}/{time}.png")
            logs[name].append(f"{time} {name}/{time}.png")
        turn = shot.pose[:3, :3]
        values, vectors = np.linalg.eig(turn)
        axis = vectors[:, np.abs(values - 1).argmin()].real
        sine = axis @ (turn - turn.T)[[2, 0, 1], [1, 2, 0]] / 2
        half = np.arctan2(sine, (turn.trace() - 1) / 2) / 2
        pose = " ".join(map(str, [*shot.pose[:3, 3], *np.sin(half) * axis, np.cos(half)]))
        logs["groundtruth"] += [f"{1305031102 + index / 10 - 0.002} {pose}"]
        logs["groundtruth"] += [f"{1305031102 + index / 10 + 0.03} 9 9 9 0 0 0 1"]
    for name, lines in logs.items():
        (folder / f"{name}.txt").write_text("\n".join(lines))
    _matrix(folder / "camera-intrinsics.txt", _lens(shot, 3))


FORMATS = [native, nerfstudio, scannet, seven_scenes, tum]
