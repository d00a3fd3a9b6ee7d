"""`merge3d ask`, and what other commands share: answers go to stdout, and all else to stderr."""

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

from merge3d.capture.formats.reading import CaptureOptions
from merge3d.errors import InputError
from merge3d.options import Options
from merge3d_client import Client
from merge3d_client.answer import CUT_OFF
from merge3d_client.scene import Conversation
from merge3d_client.upload import Progress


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
        with progress_bar() as progress:
            if stored is None:
                scene = client.scene(args.paths, progress, **stated(args))
            else:
                scene = client.open(stored)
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


def stated(args: Namespace) -> dict[str, Any]:
    """The flags that say how a capture is read."""
    return {name: vars(args)[name] for name in CaptureOptions.model_fields.keys() & vars(args)}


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
            piece = plain(piece) if sys.stdout.isatty() else piece
            print(piece if first else piece.lstrip(), end="", flush=True)
        first = first or time.perf_counter()
    end, keyframes = time.perf_counter(), answer.keyframes
    waited, total = (first or end) - start, end - start
    if as_json:
        names = "finish_reason", "frames", "visual_tokens", "kept_tokens", "measurements"
        facts = {"answer": answer.text.strip()} | {name: getattr(answer, name) for name in names}
        facts |= {"first_token_seconds": round(waited, 3), "total_seconds": round(total, 3)}
        return print(
            json.dumps(facts | {"keyframes": [f._asdict() for f in keyframes]}), flush=True
        )
    print(flush=True)
    named = re.findall(r'\bframe"?[-: ]+(\d{1,4})\b', answer.text, re.IGNORECASE)
    for number in sorted(set(map(int, named)) & set(range(len(keyframes)))):
        _note(f"Frame-{number} is {keyframes[number]}")
    for measurement in answer.measurements:
        _note(f"Measured: {measurement['text']}")
    if answer.focus:
        _note(f"Beyond the overview, it saw {', '.join(map(str, answer.focus))}")
    some = f"{len(keyframes)} of " * (len(keyframes) < answer.frames)
    cut = "; cut off at --max-tokens" if answer.finish_reason == "length" else ""
    _note(
        f"{some}{answer.frames} frames, {answer.visual_tokens} -> {answer.kept_tokens} visual "
        f"tokens; first token {waited:.2f} s, total {total:.2f} s{cut}"
    )


@contextmanager
def progress_bar() -> Iterator[Progress]:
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
    print(plain(text), file=sys.stderr)


def plain(text: str) -> str:
    """A file's name or a model's answer must not drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)
