"""Every question under every setting. Each answer is written at once, so a run can resume."""

import json
import secrets
import sys
import time
from argparse import Namespace
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import openai
from tqdm import tqdm

from merge3d.capture.formats import read_files
from merge3d.capture.sent import SentFile
from merge3d.errors import InputError
from merge3d.media.files import IMAGE_SUFFIXES
from merge3d.options import Options
from merge3d_client.client import Client
from merge3d_client.evaluation import report
from merge3d_client.evaluation.questions import Question, read_questions
from merge3d_client.evaluation.report import FEWER, WHOLE, Setting, Trial
from merge3d_client.scene import Scene

STORED = "scene:"


class _Source(NamedTuple):
    scene: Scene
    stamps: Any  # they change when its frames do
    has_several_frames: bool


def run(client: Client, args: Namespace) -> None:
    if args.frames is not None and args.frames < 1:
        raise InputError("--frames must be at least 1")
    if not 0 < args.margin < 100:
        raise InputError("--margin must be between 0 and 100 points")
    questions = read_questions(args.folder)
    sources = {name: _source(client, args.folder, name) for name in questions}
    offer: Any = client.openai.get("/limits", cast_to=object)
    shared = Options.among(vars(args))
    if args.frames:
        shared["keyframes"] = min(args.frames, offer["max_frames"])
    if unknown := set(args.methods or ()) - set(offer["methods"]):
        raise InputError(f"the server has no {min(unknown)}: start it with --merger")
    ratios = [Options.parse({"retention": ratio}).retention for ratio in args.retentions]
    ratios = [r for r in dict.fromkeys(ratios) if min(r, shared.get("encoder_retention", 1)) < 1]
    methods = dict.fromkeys(args.methods or offer["methods"])
    settings = [Setting(WHOLE, 1.0), *(Setting(method, r) for method in methods for r in ratios)]
    if any(source.has_several_frames for source in sources.values()):
        settings += [Setting(FEWER, ratio) for ratio in ratios if ratio < 1]
        if shared.get("focus"):
            settings.append(Setting(FEWER, 1.0))

    trials: dict[Setting, list[Trial]] = {setting: [] for setting in settings}
    colds: dict[Setting, list[float]] = {setting: [] for setting in settings}
    total = len(settings) * sum(map(len, questions.values()))
    with Log(Path(f"{args.out}.jsonl"), args.fresh) as log, tqdm(total=total, unit="answer") as bar:
        for number, (name, asked) in enumerate(questions.items()):
            bar.set_description(name)
            setup = [offer["setup"], shared, args.max_tokens, sources[name].stamps]
            exam = _Exam(sources[name], name, shared, args, log, setup)
            try:
                for turn, question in enumerate(asked, number):
                    first = turn % len(settings)  # no setting always follows the same other
                    for setting in settings[first:] + settings[:first]:
                        if turn == number < args.cold_scenes:
                            colds[setting].append(exam.ask(question, setting, True)["first_token"])
                        trials[setting].append(Trial(question, exam.ask(question, setting, False)))
                        bar.update()
            finally:
                exam.close()
    if log.reused:
        print(
            f"{log.reused} answers were in {args.out}.jsonl; --fresh asks again.", file=sys.stderr
        )
    report.write(trials, colds, args.out, args.margin / 100)


class Log:
    """JSON lines, by a key of all that an answer depends on. A line that was cut off is ignored."""

    def __init__(self, path: Path, fresh: bool) -> None:
        self._file, self._known, self.reused = path.open("a+b"), dict[str, Any](), 0
        self._file.seek(0)
        content = self._file.read()
        for line in () if fresh else content.splitlines():
            with suppress(ValueError, KeyError, TypeError):
                record = json.loads(line)
                self._known[record["key"]] = record
        self._file.write(b"\n" * (content[-1:] not in b"\n"))

    def __enter__(self) -> "Log":
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def get(self, key: str) -> dict[str, Any] | None:
        self.reused += key in self._known
        return self._known.get(key)

    def add(self, record: dict[str, Any]) -> dict[str, Any]:
        self._file.write(json.dumps(record, ensure_ascii=False).encode(errors="replace") + b"\n")
        self._file.flush()
        return record


class _Exam:
    """One scene. It is uploaded only if an answer is missing."""

    def __init__(
        self,
        source: _Source,
        name: str,
        shared: dict[str, Any],
        args: Namespace,
        log: Log,
        setup: list[Any],
    ) -> None:
        self._scene, self._name, self._warm = source.scene, name, set[Setting]()
        self._shared, self._args, self._log, self._setup = shared, args, log, setup

    def ask(self, question: Question, setting: Setting, cold: bool) -> dict[str, Any]:
        prompt = f"{question.prompt()}\n{self._args.instruction}".strip()
        facts: dict[str, Any] = {
            "scene": self._name,
            "question": prompt,
            **setting._asdict(),
            "cold": cold,
        }
        key = sha256(json.dumps([self._setup, facts]).encode()).hexdigest()[:32]
        if known := self._log.get(key):
            return known
        keywords = self._options(setting)
        if cold:
            keywords |= {"extra_headers": {"X-Merge3D-Cold": "1"}}
        elif setting not in self._warm:
            _timed(self._scene, prompt, 1, keywords)  # encodes and merges, unmeasured
            self._warm.add(setting)
        facts |= _timed(self._scene, prompt, 1 if cold else self._args.max_tokens, keywords)
        mark = question.is_correct(facts["answer"]) if question.accept and not cold else None
        return self._log.add(facts | {"correct": mark, "key": key})

    def close(self) -> None:
        if not self._name.startswith(STORED):
            with suppress(openai.APIError):  # the server evicts it sooner or later
                self._scene.delete()

    def _options(self, setting: Setting) -> dict[str, Any]:
        self._scene.upload()
        if setting.method not in (WHOLE, FEWER):
            return self._shared | setting._asdict()
        exact = self._shared | {"retention": 1, "encoder_retention": 1}
        if setting.method == WHOLE:
            return exact
        # As many tokens as the setting of this retention has, with no frame chosen by a question.
        described = self._scene.describe(exact)
        count = round(setting.retention * len(described["keyframes"])) + described["focus"]
        return exact | {"keyframes": max(1, count), "focus": 0}


def _timed(scene: Scene, prompt: str, max_tokens: int, keywords: dict[str, Any]) -> dict[str, Any]:
    start, first = time.perf_counter(), None
    salt = {"cache_salt": secrets.token_hex(8)}  # every answer pays for its own prefill
    answer = scene.ask(prompt, temperature=0, max_tokens=max_tokens, extra_body=salt, **keywords)
    for _ in answer:
        first = first or time.perf_counter()
    end = time.perf_counter()
    times = {"first_token": round((first or end) - start, 4), "total": round(end - start, 4)}
    return {"answer": answer.text.strip(), "visual_tokens": answer.kept_tokens} | times


def _source(client: Client, folder: Path, name: str) -> _Source:
    """All of a scene's frames go to the server, which chooses what it would show any client."""
    if name.startswith(STORED):
        try:
            scene = client.open(name.removeprefix(STORED))
        except openai.NotFoundError:
            raise InputError(f"the server has no {name}") from None
        return _Source(scene, scene.revision, scene.frames > 1)
    views = read_files(folder / name)
    is_video = Path(views[0].name).suffix.lower() not in IMAGE_SUFFIXES
    return _Source(client.scene(views), _stamps(folder / name, views), len(views) > 1 or is_video)


def _stamps(source: Path, views: list[SentFile[Path]]) -> list[Any]:
    """What changes with a scene. The files that come out of a zip or a recording are always new."""
    files = [path for view in views for path in (view.picture, view.depth) if path]
    files = [path for path in files if not path.name.isdecimal()] or [source]
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return [stamps, [view.camera for view in views]]
