"""`merge3d ask` and `merge3d scenes`: answers go to stdout, and all else to stderr."""

import json
import re
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx2
import openai
from tqdm import tqdm

from merge3d.capture.formats import read_files
from merge3d.errors import InputError, NameTakenError
from merge3d.markdown import table
from merge3d.options import Options
from merge3d_client import Client
from merge3d_client.answer import CUT_OFF
from merge3d_client.frames import Keyframe
from merge3d_client.scene import Conversation, Scene
from merge3d_client.upload import Progress

STALLED_SECONDS = 30


@contextmanager
def connect(args: Namespace) -> Iterator[Client]:
    """A client whose failures are `OSError`s of one line."""
    try:
        yield Client(args.url, args.api_key, timeout=openai.Timeout(None, connect=5))
    except openai.APIConnectionError:
        hint = "start one with `merge3d serve`"
        raise ConnectionError(f"no server answers at {args.url}; {hint}") from None
    except httpx2.TransportError:  # the SDK passes these on from a stream
        raise ConnectionError(CUT_OFF) from None
    except openai.APIError as error:
        raise OSError(_reason(error)) from None


def ask(args: Namespace) -> None:
    options = Options.among(vars(args))
    sampling = {"max_tokens": args.max_tokens, "temperature": args.temperature}
    stored = args.paths[0].removeprefix("scene:") if args.paths[0].startswith("scene:") else None
    if stored is not None and args.paths[1:]:
        raise InputError("a stored scene stands alone: add frames with `merge3d scenes add`")
    start = time.perf_counter()
    with connect(args) as client:
        with _progress() as progress:
            scene = client.scene(args.paths, progress) if stored is None else client.open(stored)
            scene.upload()
        conversation = scene.conversation(**options, **sampling)
        try:
            if args.question is None:
                _converse(conversation, scene.frames, args.json)
            else:
                _print(conversation.ask(args.question), start, args.json)
        finally:
            if stored is None:
                with suppress(openai.APIError):  # the server evicts it sooner or later
                    scene.delete()


def add(args: Namespace) -> None:
    with connect(args) as client, _progress() as progress:
        views = read_files(args.paths)
        try:
            scene = client.store(args.name, views, progress=progress)
            change = "all are new"
        except (NameTakenError, openai.ConflictError):
            scene = client.open(args.name)
            new, known = scene.append(views, progress, only_new=True)
            change = f"added {new} new, and skipped {known} that it had already"
        shown = len(scene.keyframes())
        print(f"{scene.name}: {scene.frames} frames, of which {shown} are keyframes; {change}")
        limits: Any = client.openai.get("/limits", cast_to=object)
        if limits["index_model"] and not args.no_wait:
            _follow_index(scene)


def search(args: Namespace) -> None:
    with connect(args) as client:
        hits = client.open(args.name).search(args.text, args.limit)
    rows = [hit._asdict() for hit in hits]
    if args.json:
        return print(json.dumps(rows))
    for hit in hits:
        print(_plain(f"{hit.score:.3f}  {Keyframe(*hit[:3])} (index {hit.index})"))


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
        facts = {name: getattr(scene, name) for name in ("id", "name", "frames", "visual_tokens")}
        return print(json.dumps(facts | {"keyframes": [frame._asdict() for frame in keyframes]}))
    print(
        f"{scene.name or scene.id}: {scene.frames} frames, of which {len(keyframes)} are keyframes"
    )
    for number, frame in enumerate(keyframes):
        print(_plain(f"Frame-{number} is {frame} (index {frame.index})"))


def delete(args: Namespace) -> None:
    with connect(args) as client:
        client.delete(args.name)


def _follow_index(scene: Scene) -> None:
    """The server goes on if this is interrupted."""
    moved = time.monotonic()
    with tqdm(desc="Indexing", total=scene.frames, unit="frame", delay=1, leave=False) as bar:
        while (done := scene.describe({})["indexed_frames"]) < min(bar.total, scene.frames):
            if done > bar.n:
                moved = time.monotonic()
                bar.update(done - bar.n)
            elif time.monotonic() - moved > STALLED_SECONDS:
                scene.search("anything", 1)  # which finishes the index, or says what stops it
            time.sleep(0.25)


def _converse(conversation: Conversation, frames: int, as_json: bool) -> None:
    typed = sys.stdin.isatty()
    if typed:
        with suppress(ImportError):
            import readline  # noqa: F401  # line editing and history
        _note(f"{frames} frames. Ctrl-C stops an answer, and Ctrl-D ends.")
    with suppress(EOFError):
        while True:
            question = input("> " if typed and sys.stdout.isatty() else "").strip()
            start = time.perf_counter()
            try:
                if question:
                    _print(conversation.ask(question), start, as_json)
            except (KeyboardInterrupt, openai.BadRequestError) as error:
                if not typed:
                    raise
                _note(f"\n{_reason(error) or 'Stopped.'}")


def _print(answer: Any, start: float, as_json: bool) -> None:
    first = None
    for piece in answer:
        if not as_json:
            piece = _plain(piece) if sys.stdout.isatty() else piece
            print(piece if first else piece.lstrip(), end="", flush=True)
        first = first or time.perf_counter()
    end, keyframes = time.perf_counter(), answer.keyframes
    waited, total = (first or end) - start, end - start
    if as_json:
        names = "finish_reason", "frames", "visual_tokens", "kept_tokens"
        facts = {"answer": answer.text.strip()} | {name: getattr(answer, name) for name in names}
        facts |= {"first_token_seconds": round(waited, 3), "total_seconds": round(total, 3)}
        return print(
            json.dumps(facts | {"keyframes": [f._asdict() for f in keyframes]}), flush=True
        )
    print(flush=True)
    named = re.findall(r'\bframe"?[-: ]+(\d{1,4})\b', answer.text, re.IGNORECASE)
    for number in sorted(set(map(int, named)) & set(range(len(keyframes)))):
        _note(f"Frame-{number} is {keyframes[number]}")
    if answer.focus:
        _note(f"Beyond the overview, it saw {', '.join(map(str, answer.focus))}")
    some = f"{len(keyframes)} of " * (len(keyframes) < answer.frames)
    cut = "; cut off at --max-tokens" if answer.finish_reason == "length" else ""
    _note(
        f"{some}{answer.frames} frames, {answer.visual_tokens} -> {answer.kept_tokens} visual "
        f"tokens; first token {waited:.2f} s, total {total:.2f} s{cut}"
    )


@contextmanager
def _progress() -> Iterator[Progress]:
    with tqdm(desc="Uploading", unit="B", unit_scale=True, delay=1, leave=False) as bar:

        def progress(sent: int, total: int) -> None:
            bar.total = total
            bar.update(sent - bar.n)
            if sent == total:
                bar.close()

        yield progress


def _reason(error: BaseException) -> str:
    body = getattr(error, "body", None)
    return body["message"] if isinstance(body, dict) else str(error)


def _note(text: str) -> None:
    print(_plain(text), file=sys.stderr)


def _plain(text: str) -> str:
    """A file's name or a model's answer must not drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)
