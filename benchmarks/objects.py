"""Finding, counting and measuring objects, on SmolVLM2.

python -m benchmarks.objects SCENES [--rooms ROOMS] [--held-out] [--only PART...]

`objects-truth.json` is model-labelled: each thing's outline on a plan of the measured points, and
its heights. The thresholds were set on them. Half of the wordings and of the rooms are held out.
"""

import json
import re
import time
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import combinations, cycle
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks.captures import seconds
from merge3d.backbones import CPU_MODEL
from merge3d.capture.formats import read_files
from merge3d.capture.shapes import distances
from merge3d.markdown import table
from merge3d_client import Client
from merge3d_client.evaluation.questions import read_questions
from merge3d_client.scene import Scene
from tests.support.servers import MERGE3D, Server

Rows = Iterator[dict[str, Any]]
RIGHT, SIZE, DISTANCE = 0.3, 0.15, 0.25  # metres, a share, and metres
WORDINGS = (
    "How far is the {} from the {}?",
    "How far away from the {} is the {}?",
    "What is the distance between the {} and the {}?",
    "I need the distance from the {} to the {}.",
    "How many metres separate the {} and the {}?",
    "Roughly how many meters are there between the {} and the {}?",
    "Tell me how far apart the {} and the {} are.",
    "What's the gap between {} and {}? Answer briefly.",
    "Measuring from the closest point of each object, what is the distance between the {} and "
    "the {} (in meters)?",
    "If I start at the {}, how far do I walk to reach the {}?",
    "How close is the {} to the {}?",
    "Please measure the shortest distance between the {} and the {} in this room.",
)
COUNTING = re.compile(r"how many ([a-z ]+?) (?:are|is) (?:there|in th\w+ \w+)( in th\w+ \w+)? ?\?")
FURNITURE = re.compile("chair|table|sofa|bed|desk|stool|cabinet|shel")

LARGEST = re.compile(
    r"what is the (largest|biggest) (object|piece of furniture)( in th\w+ \w+)? ?\?"
)
UNUSUAL = "piano", "bicycle", "guitar", "ladder", "suitcase", "dog", "washing machine", "fireplace"


def solid(place: dict[str, Any]) -> np.ndarray:
    """Points all over a marked place."""
    random, outline = np.random.default_rng(0), np.array(place["outline"])
    ground = random.dirichlet([0.15] * len(outline), 1500) @ outline
    low, high = place["heights"]
    return np.c_[ground, random.uniform(low, high, len(ground))]


def tally(marks: dict[str, list[bool]]) -> dict[str, str]:
    return {name: f"{sum(own)} of {len(own)}" for name, own in marks.items()}


class Bench:
    def __init__(self, args: Namespace, stack: ExitStack) -> None:
        self._args, url = args, args.url
        if not url:
            folder = stack.enter_context(TemporaryDirectory())
            command = [MERGE3D, "serve", CPU_MODEL, "--scene-dir", folder]
            url = stack.enter_context(Server(command, timeout=3600)).url
        self._client = Client(url, timeout=3600)
        self._truth = json.loads(Path(__file__).with_name("objects-truth.json").read_text())

    def _scene(self, name: str, frames: Any = None) -> Scene:
        if name not in [scene["name"] for scene in self._client.scenes()]:
            self._client.store(name, frames or self._args.scenes / name)
        scene = self._client.open(name)
        while not scene.describe()["indexed"]:
            time.sleep(0.5)
        return scene

    def finding(self) -> Rows:
        """Sizes and distances are of the objects that were right."""
        marks, first, again = defaultdict[str, list[bool]](list), [], []
        for name, truth in self._truth.items():
            scene, right = self._scene(name), []
            for thing in truth["things"]:
                first.append(seconds(partial(scene.objects, thing["name"])))
                again.append(seconds(partial(scene.objects, thing["name"])))
                found, places = scene.objects(thing["name"]), list(map(solid, thing["places"]))
                if not places:
                    marks["not there: none"].append(not found)
                    continue
                if "count" in thing:
                    marks["counts"].append(len(found) == thing["count"])
                centre = np.array([found[0].point if found and found[0].point else [1e3] * 3])
                misses = [distances(centre @ np.transpose(truth["axes"]), p)[0] for p in places]
                marks["there: the best is right"].append(min(misses) < RIGHT)
                if min(misses) < RIGHT:
                    right.append((found[0], places[int(np.argmin(misses))]))
                    sides = zip(found[0].size or (), thing.get("size", ()), strict=False)
                    marks["sides"] += [abs(a / b - 1) < SIZE for a, b in sides if b]
            for (a, own), (b, other) in combinations(right, 2):
                error = scene.distance(a, b) - distances(own, other).min()
                marks["distances"].append(abs(error) < DISTANCE)
        yield tally(marks)
        yield {"first (s)": median(first), "slowest": max(first), "again": median(again)}

    def chat(self) -> Rows:
        marks = defaultdict[str, list[bool]](list)
        wordings = cycle(WORDINGS[self._args.held_out :: 2])
        for name, truth in self._truth.items():
            scene = self._scene(name)
            there = [thing["name"] for thing in truth["things"] if thing["places"]]
            names = [name for name in there if scene.objects(name)]
            for pair in list(combinations(names, 2))[::3][:6]:
                answer = scene.ask(next(wordings).format(*pair), max_tokens=40, temperature=0)
                said = re.findall(r"\d+(?:\.\d+)?", answer.read())
                metres = [each["metres"] for each in answer.measurements if "metres" in each]
                holds = any(abs(float(n) - value) < 0.051 for n in said for value in metres[:1])
                marks["measured"].append(len(metres) == 1)
                marks["the answer holds the number"].append(holds)
                if not holds:
                    print(pair, [each["text"] for each in answer.measurements], repr(answer.text))
        yield tally(marks)

    def rooms(self) -> Rows:
        """People's questions about furniture in single photos, which have no depth."""
        marks = defaultdict[str, list[bool]](list)
        for place, (photo, asked) in enumerate(sorted(read_questions(self._args.rooms).items())):
            counting = [(COUNTING.fullmatch(each.question.lower()), each) for each in asked]
            counting = [
                (match, each) for match, each in counting if match and FURNITURE.search(match[1])
            ]
            if place // 4 % 2 != self._args.held_out or not counting:
                continue
            scene = self._client.scene(self._args.rooms / photo)
            for match, each in counting:
                assert match
                count = len(scene.objects(match[1]))
                marks["by the detector"].append(each.is_correct(str(count)))
                answer = scene.ask(each.question, max_tokens=20, temperature=0)
                marks["by the model"].append(each.is_correct(answer.read()))
            scene.delete()
        yield tally(marks)

    def presence(self) -> Rows:
        """In one photo of each room: what people called its largest thing, and a thing it lacks."""
        marks, unusual = defaultdict[str, list[bool]](list), cycle(UNUSUAL)
        for place, (photo, asked) in enumerate(sorted(read_questions(self._args.rooms).items())):
            largest = [each for each in asked if LARGEST.fullmatch(each.question.lower())]
            if place // 4 % 2 != self._args.held_out or not largest:
                continue
            scene = self._client.scene(self._args.rooms / photo)
            marks["there: found"].append(bool(scene.objects((largest[0].accept or [""])[0])))
            marks["not there: none"].append(not scene.objects(next(unusual)))
            scene.delete()
        yield tally(marks)

    def speed(self) -> Rows:
        """Each lap of the longer walks is moved 100 m on, so that it counts as a new place."""
        walk = read_files(self._args.scenes / "walk")
        for count in 400, 4096:
            frames = []
            for index, view in zip(range(count), cycle(walk)):
                assert view.camera and view.camera.pose
                pose = np.array(view.camera.pose)
                pose[0, 3] += index // len(walk) * 100
                camera = view.camera._replace(pose=pose.tolist())
                frames.append(replace(view, camera=camera))
            scene = self._scene(f"laps {count}", frames)
            things = "chair", "window", "plate", "door"
            first = [seconds(partial(scene.objects, thing)) for thing in things]
            row = {
                "frames": count,
                "views": scene.describe()["views"],
                "slowest query (s)": max(first),
            }
            row |= {"median": median(first), "again": seconds(partial(scene.objects, things[0]))}
            yield row | ({"inventory": seconds(scene.objects)} if count < 1000 else {})
            scene.delete()
        scene, times = self._scene("walk"), defaultdict[str, list[float]](list)
        for number in range(10):
            for measure in None, False:
                asked = partial(
                    scene.ask, f"{number} {measure}: what colour is the sofa?", max_tokens=1
                )
                times[f"measure {measure}"].append(seconds(lambda: asked(measure=measure).read()))  # noqa: B023
        yield {"another question (s)": ""} | {name: median(own) for name, own in times.items()}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("scenes", type=Path, help="a folder with walk, dining and living")
    parser.add_argument("--rooms", type=Path, help="photos, with people's questions.jsonl")
    parser.add_argument("--held-out", action="store_true")
    parser.add_argument("--url", help="of a server that is running, in place of a new one")
    parser.add_argument("--only", nargs="+", default=["finding", "chat", "speed"])
    args = parser.parse_args()
    with ExitStack() as stack:
        bench = Bench(args, stack)
        for part in dict.fromkeys([*args.only, *["rooms", "presence"] * bool(args.rooms)]):
            for row in getattr(bench, part)():
                print(table([row]), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
