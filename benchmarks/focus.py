"""Answers about stored captures under each setting, their speed, and the search, on SmolVLM2.

python -m benchmarks.focus SCENES [--rooms ROOMS] [--held-out] [--only PART...]

`focus-questions.jsonl` is model-labelled. Half of it is held out, and chose no setting.
"""

import json
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks import peers
from benchmarks.captures import seconds
from benchmarks.interfaces import Chat, Request
from merge3d.backbones import CPU_MODEL
from merge3d.capture.formats import read_files
from merge3d.markdown import table
from merge3d_client import Client
from merge3d_client.evaluation.questions import Question, read_questions
from merge3d_client.scene import Scene
from merge3d_server.machine.cpu import cpu_dtype
from tests.support.calls import chat, user
from tests.support.samples import unseen_files
from tests.support.servers import MERGE3D, Server

Rows = Iterator[dict[str, Any]]
ANSWER_TOKENS = 20
SETTINGS: list[dict[str, Any]] = [
    {"keyframes": 32, "focus": 0},
    {"keyframes": 12, "focus": 0},
    {"keyframes": 32, "focus": 4},
    {"keyframes": 32, "focus": 4, "retention": 0.25},
    {"keyframes": 8, "focus": 4},
    {"keyframes": 8, "focus": 2},
]


class Bench:
    def __init__(self, args: Namespace, stack: ExitStack) -> None:
        self._args, self._stack = args, stack
        folder = args.scene_dir or stack.enter_context(TemporaryDirectory())
        self._command = [MERGE3D, "serve", CPU_MODEL, "--scene-dir", folder]
        lines = Path(__file__).with_name("focus-questions.jsonl").read_text().splitlines()
        self._questions = [q for q in map(json.loads, lines) if q["_held_out"] == args.held_out]
        self._start()

    def _start(self) -> None:
        self._server = self._stack.enter_context(Server(self._command, timeout=3600))
        self._client = Client(self._server.url, timeout=3600)

    def _scene(self, name: str, frames: Any) -> Scene:
        if name in [scene["name"] for scene in self._client.scenes()]:
            return self._client.open(name)
        return self._client.store(name, frames)

    def _until_prepared(self) -> None:
        while self._server.metrics()["merge3d_scenes_preparing"]:
            time.sleep(0.5)

    def speed(self) -> Rows:
        """Stock vLLM gets the frames that each question was shown here, in the same order."""
        files = read_files(self._args.scenes / "walk")
        scene = self._scene("walk", files)
        indexing = seconds(partial(scene.search, "a door"))
        indexed = self._server.metrics()["merge3d_frames_indexed_total"]
        yield {"measure": "indexing a frame", "seconds": indexing / max(1, indexed)}
        yield {"measure": "the rest of the idle work", "seconds": seconds(self._until_prepared)}
        times, requests = [], []
        for asked in [each for each in self._questions if each["scene"] == "walk"][:9]:
            start = time.perf_counter()
            answer = scene.ask(asked["question"], max_tokens=1)
            answer.read()
            times.append(time.perf_counter() - start)
            shown = [files[frame.index].picture.read_bytes() for frame in answer.keyframes]
            requests.append(Request(shown, asked["question"]))
        yield {"measure": "a new question's first token", "seconds": median(times)}
        cold = {"max_tokens": 1, "focus": 0, "extra_headers": {"X-Merge3D-Cold": "1"}}
        yield {
            "measure": "32 cold frames",
            "seconds": seconds(lambda: scene.ask("?", **cold).read()),
        }
        if self._args.stock:
            dtype = str(cpu_dtype()).removeprefix("torch.")
            with peers.stock_vllm(dtype, self._args.stock) as stock:
                first_tokens = [Chat(stock)(request).first_token for request in requests]
            yield {
                "measure": "stock vLLM, the overview cached",
                "seconds": median(first_tokens[1:]),
            }

    def turns(self) -> Rows:
        """A later turn adds one exact frame to 15, beside that frame's like on its own."""
        frames = unseen_files("PNG", 21, (640, 480))

        def ask(*messages: Any) -> float:
            return seconds(partial(chat, self._server, list(messages), max_tokens=1))

        first, reply = (
            user(*frames[:15], "What is this?"),
            {"role": "assistant", "content": "A room."},
        )
        cold = ask(first)
        lone = median(ask(user(frame, "And this?")) for frame in frames[15:18])
        added = median(ask(first, reply, user(frame, "And this?")) for frame in frames[18:])
        yield {"15 cold frames (s)": cold, "a lone frame (s)": lone, "one more (s)": added}

    def answers(self) -> Rows:
        scenes = {name: self._scene(name, self._args.scenes / name) for name in ("walk", "kitchen")}
        for options in self._args.settings:
            row, tokens = {"setting": json.dumps(options)}, []
            marks: dict[str, list[bool]] = {}
            for asked in self._questions:
                answer = scenes[asked["scene"]].ask(
                    asked["question"], max_tokens=ANSWER_TOKENS, temperature=0, **options
                )
                correct = Question(**asked).is_correct(answer.read())
                kind = "whole place" if asked["_about"] == "place" else f"{asked['scene']} details"
                marks.setdefault(kind, []).append(correct)
                tokens.append(answer.kept_tokens)
            row["visual tokens"] = str(round(fmean(tokens)))
            yield row | {kind: f"{sum(own)} of {len(own)}" for kind, own in marks.items()}

    def rooms(self) -> Rows:
        """How often the photo that a person asked about is among the search's best four."""
        by_photo = sorted(read_questions(self._args.rooms).items())[self._args.held_out :: 2]
        scene = self._scene(
            f"rooms {self._args.held_out}", [self._args.rooms / n for n, _ in by_photo]
        )
        scene.search("a door")
        asked = [(index, own[0].question) for index, (_, own) in enumerate(by_photo)]
        hits = [(index, scene.search(text, 4)) for index, text in asked]
        found = [index in [hit.index for hit in best] for index, best in hits]
        scene.delete()
        blind = 4 / len(asked)
        yield {
            "photos": len(asked),
            "among the search's best 4": fmean(found),
            "by chance": blind,
        }

    def growth(self) -> Rows:
        files = read_files(self._args.scenes / "walk")
        for depth, sent in ("with depth", files), ("without", [file.picture for file in files]):
            scene, chosen = self._client.scene(sent[:70]), []
            for file in sent[70:]:
                scene.append([file])
                chosen.append([set(scene.keyframes(keyframes=count)) for count in (8, 32)])
            scene.delete()
            changes = [
                [len(b - a) for a, b in zip(*pair, strict=True)] for pair in pairwise(chosen)
            ]
            means = map(fmean, zip(*changes, strict=True))
            yield {"walk": depth} | dict(zip(("changed of 8", "of 32"), means, strict=True))

    def search(self) -> Rows:
        """The walk's frames are repeated. Search treats each as a frame of its own."""
        files = read_files(self._args.scenes / "walk")
        counts = 1024, 4096
        for count in counts:
            self._scene(f"long {count}", (files * 30)[:count]).search("a door")
        self._server.stop()
        self._start()
        for count in reversed(counts):
            route = f"/v1/scenes/long {count}/search"
            texts = [
                f"{count} {thing}" for thing in ("sinks", "sofas", "plants", "posters", "cups")
            ]
            times = [
                seconds(partial(self._server.http.get, route, params={"query": t})) for t in texts
            ]
            yield {"frames": count, "after a restart (s)": times[0], "later (s)": median(times[1:])}
        for count in counts:
            self._client.delete(f"long {count}")


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("scenes", type=Path, help="a folder with the captures walk and kitchen")
    parser.add_argument("--rooms", type=Path, help="photos, with people's questions.jsonl")
    parser.add_argument("--held-out", action="store_true")
    parser.add_argument("--settings", nargs="+", type=json.loads, default=SETTINGS)
    parser.add_argument("--stock", help="also time stock vLLM, with these flags")
    parser.add_argument("--scene-dir", help="keeps the scenes and their index for the next run")
    parser.add_argument(
        "--only", nargs="+", default=["turns", "speed", "answers", "growth", "search"]
    )
    args = parser.parse_args()
    with ExitStack() as stack:
        bench = Bench(args, stack)
        for part in dict.fromkeys([*args.only, *["rooms"] * bool(args.rooms)]):
            rows = []
            for row in getattr(bench, part)():
                print(row, file=sys.stderr, flush=True)
                rows.append(row)
            print(table(rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
