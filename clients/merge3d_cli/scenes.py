"""`merge3d scenes`: the server's named scenes."""

import json
import time
from argparse import Namespace
from typing import Any

import openai
from tqdm import tqdm

from merge3d.capture.formats import read_files
from merge3d.capture.formats.reading import CaptureOptions, Reading
from merge3d.errors import NameTakenError
from merge3d.markdown import table
from merge3d.media.limits import Limits
from merge3d.options import Options
from merge3d_cli.terminal import connect, plain, progress_bar, stated
from merge3d_client.frames import Keyframe
from merge3d_client.scene import Scene

STALLED_SECONDS = 30


def add(args: Namespace) -> None:
    with connect(args) as client, progress_bar() as progress:
        limits: Any = client.openai.get("/limits", cast_to=object)
        views = read_files(
            args.paths, Reading(CaptureOptions.parse(stated(args)), Limits(**limits))
        )
        try:
            scene = client.store(args.name, views, progress=progress)
            change = "all are new"
        except (NameTakenError, openai.ConflictError):
            scene = client.open(args.name)
            new, known = scene.append(views, progress, only_new=True)
            change = f"added {new} new, and skipped {known} that it had already"
        shown = len(scene.keyframes())
        print(f"{scene.name}: {scene.frames} frames, of which {shown} are keyframes; {change}")
        _print_metres(scene)
        if limits["index_model"] and not args.no_wait:
            _follow_index(scene)


def search(args: Namespace) -> None:
    with connect(args) as client:
        hits = client.open(args.name).search(args.text, args.limit)
    rows = [hit._asdict() for hit in hits]
    if args.json:
        return print(json.dumps(rows))
    for hit in hits:
        print(plain(f"{hit.score:.3f}  {Keyframe(*hit[:3])} (index {hit.index})"))


def listing(args: Namespace) -> None:
    with connect(args) as client:
        scenes = client.scenes()
    rows = [{key: scene[key] for key in ("name", "frames", "id")} for scene in scenes]
    print(
        json.dumps(scenes) if args.json else table(rows) if rows else "There are no named scenes."
    )


def show(args: Namespace) -> None:
    with connect(args) as client:
        scene = client.open(args.name)
        keyframes = scene.keyframes(**Options.among(vars(args)))
    if args.json:
        names = "id", "name", "frames", "visual_tokens", "metres", "reason"
        facts = {name: getattr(scene, name) for name in names}
        return print(json.dumps(facts | {"keyframes": [frame._asdict() for frame in keyframes]}))
    print(
        f"{scene.name or scene.id}: {scene.frames} frames, of which {len(keyframes)} are keyframes"
    )
    _print_metres(scene)
    for number, frame in enumerate(keyframes):
        print(plain(f"Frame-{number} is {frame} (index {frame.index})"))


def objects(args: Namespace) -> None:
    with connect(args) as client:
        found = client.open(args.name).objects(args.text)
    if args.json:
        return print(json.dumps([thing._asdict() for thing in found]))
    rows = [
        {
            "label": thing.label,
            "score": f"{thing.score:.2f}",
            "size (m)": " x ".join(f"{side:.2f}" for side in thing.size or ()),
            "centre (m)": ", ".join(f"{value:.2f}" for value in thing.point or ()),
            "frame": thing.frame,
            "views": len(thing.seen),
            "id": thing.id,
        }
        for thing in found
    ]
    print(plain(table(rows) if rows else f"No {args.text or 'object'} was found."))


def distance(args: Namespace) -> None:
    with connect(args) as client:
        metres = client.open(args.name).distance(args.a, args.b)
    a, b = metres.a, metres.b
    if args.json:
        return print(json.dumps({"metres": metres, "from": a._asdict(), "to": b._asdict()}))
    ends = f"the {a.label} in frame {a.frame} to the {b.label} in frame {b.frame}"
    print(plain(f"{metres:.2f} m from {ends}"))


def export(args: Namespace) -> None:
    with connect(args) as client:
        scene = client.open(args.name)
        scene.export(args.file)
    print(plain(f"{args.file} holds the {scene.frames} frames of {args.name}"))


def cameras(args: Namespace) -> None:
    with connect(args) as client:
        scene = client.open(args.name)
        scene.set_cameras(args.file)
    _print_metres(scene)


def remove(args: Namespace) -> None:
    with connect(args) as client:
        scene = client.open(args.name)
        scene.remove(args.indices)
    print(plain(f"{args.name}: {scene.frames} frames are left"))
    _print_metres(scene)


def delete(args: Namespace) -> None:
    with connect(args) as client:
        client.delete(args.name)


def _follow_index(scene: Scene) -> None:
    """The server goes on if this is interrupted."""
    moved = time.monotonic()
    with tqdm(desc="Indexing", unit="picture", delay=1, leave=False) as bar:
        while not (state := scene.describe())["indexed"]:
            bar.total = state["frames"] + state["views"]
            done = state["indexed_frames"] + state["indexed_views"]
            if done > bar.n:
                moved = time.monotonic()
                bar.update(done - bar.n)
            elif time.monotonic() - moved > STALLED_SECONDS:
                # These finish the index, or say what stops it.
                scene.search("anything", 1)
                if state["views"]:
                    scene.objects("anything")
                return
            time.sleep(0.25)


def _print_metres(scene: Scene) -> None:
    print("It has metres." if scene.metres else plain(f"It has no metres: {scene.reason}."))
