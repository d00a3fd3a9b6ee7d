"""Keyframes, appending, `locate`, and merging with depth, on real captures.

python -m benchmarks.captures WALK [CAPTURE[:START[:STRIDE[:COUNT]]]...]
"""

import math
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.fidelity import views_of
from benchmarks.language import Judge, load, merged
from benchmarks.soak import tiny_server
from merge3d.capture.formats import read_files
from merge3d.capture.sent import SentFile
from merge3d.markdown import table
from merge3d.media.files import evenly_spaced
from merge3d_client import Client

Rows = Iterator[dict[str, Any]]


def world(view: SentFile) -> np.ndarray:
    """Every pixel's point, from the files alone."""
    assert view.depth and view.camera
    camera, units = view.camera, np.asarray(Image.open(view.depth), float)
    z, (v, u) = np.where(units % 65535, units * camera.depth_scale, np.nan), np.indices(units.shape)
    local = (u - camera.cx) * z / camera.fx, (v - camera.cy) * z / camera.fy, z, np.ones_like(z)
    return (np.stack(local, axis=-1) @ np.transpose(camera.pose or []))[..., :3]


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def coverage(client: Client, views: list[SentFile[Path]]) -> Rows:
    cells = []
    for points in map(world, views):
        grid = np.floor(points[~np.isnan(points[..., 0])] / 0.2).astype(int)
        cells.append(set(np.unique(grid @ [1, 10**5, 10**10]).tolist()))
    every, steady = set().union(*cells), list(range(len(views)))
    paused = sorted(steady + [len(views) // 6, len(views) // 2] * len(views))
    for name, order in ("the walk", steady), ("with two long pauses", paused):
        chosen = {"even spacing": evenly_spaced(order, 8)}
        for way, sent in (
            ("by thumbnails", [SentFile(v.picture) for v in views]),
            ("by depth", views),
        ):
            scene = client.scene([sent[index] for index in order])
            chosen[way] = [order[frame.index] for frame in scene.keyframes(keyframes=8)]
            scene.delete()
        seen = {way: set().union(*(cells[i] for i in each)) for way, each in chosen.items()}
        yield {"voxels that 8 frames see": name} | {k: len(v) / len(every) for k, v in seen.items()}


def times(client: Client, views: list[SentFile[Path]]) -> Rows:
    for count in (20, 400, 2000, 4088):
        sent = (views * math.ceil(count / len(views)))[:count]
        row: dict[str, Any] = {"frames": count}
        row["storing (s)"] = seconds(partial(client.store, "walk", sent))
        scene = client.open("walk")
        following = (views * 2)[count % len(views) :][:7]
        appends = [seconds(partial(scene.append, [view])) for view in following]
        row["appending one (ms)"] = 1000 * median(appends)
        row["choosing 32 (s)"] = seconds(partial(scene.keyframes, keyframes=32))
        scene.delete()
        yield row


def locating(client: Client, views: list[SentFile[Path]]) -> Rows:
    scene, random, errors = client.scene(views[::20]), np.random.default_rng(0), []
    for frame, points in enumerate(map(world, views[::20])):
        for v, u in random.permutation(np.argwhere(~np.isnan(points[..., 0])))[:20]:
            errors.append(math.dist(scene.locate(frame, pixel=[u, v]).point, points[v, u]))
    yield {"pixels located": len(errors), "worst error (mm)": 1000 * max(errors)}


def merging(scenes: list[str]) -> Rows:
    encoder, language = load()
    for name in scenes:
        scene = encoder.read(views_of(name))
        assert scene.points is not None
        judge, row = Judge(language, merged(encoder, scene)), dict[str, Any](scene=name)
        for way, points in ("without", None), ("with depth", scene.points):
            result = merged(encoder, replace(scene, points=points), retention=0.1)
            plan = result.plan
            apart = (scene.points - scene.points[plan.kept][plan.assignment]).norm(dim=1)
            distance = float(apart.index_fill(0, plan.kept, math.nan).nanmean())
            row |= {f"metres {way}": distance, f"KL {way}": judge.divergence(result)}
        yield row


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("walk", help="a long capture whose depth has its frames' size")
    parser.add_argument("scenes", nargs="*", help="to merge at 0.1 on SmolVLM2")
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        tiny_server(folder, "--hang-seconds 9999") as server,
    ):
        server.named("Encoder")[0].suspend()  # or it would work ahead on each upload
        for part in (coverage, times, locating):
            print(
                table(list(part(Client(server.url), read_files(args.walk)))), end="\n\n", flush=True
            )
        server.kill()
    if args.scenes:
        print(table(list(merging(args.scenes))))


if __name__ == "__main__":
    main()
