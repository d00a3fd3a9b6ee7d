"""The ways to ask a server, each timed from the first byte read to the tokens."""

import io
import json
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import av
from PIL import Image

import merge3d_client
from merge3d.media.files import evenly_spaced
from merge3d.media.limits import Limits
from tests.support.samples import encode, part
from tests.support.servers import MERGE3D, Server

T = TypeVar("T")
QUESTION = "Describe this room in detail."


class Request(NamedTuple):
    files: Sequence[bytes]  # images, or one MP4
    question: str = QUESTION
    tokens: int = 1  # always generated in full

    @property
    def is_video(self) -> bool:
        return self.files[0][4:8] == b"ftyp"

    def save(self, folder: Path) -> list[Path]:
        paths = [folder / str(index) for index in range(len(self.files))]
        for path, file in zip(paths, self.files, strict=True):
            path.write_bytes(file)
        return paths

    def images(self) -> list[Image.Image]:
        """What a script does before it calls a peer that takes no video."""
        if not self.is_video:
            return [Image.open(io.BytesIO(file)) for file in self.files]
        with av.open(io.BytesIO(self.files[0]), "r") as container:
            stream = container.streams.video[0]
            stream.thread_type = "AUTO"
            wanted = set(evenly_spaced(range(stream.frames), Limits().video_frames))
            return [f.to_image() for i, f in enumerate(container.decode(stream)) if i in wanted]


class Timing(NamedTuple):
    first_token: float
    total: float
    prompt_tokens: int = 0


class Chat:
    """Chat completions: ours if there are `options`, or else a peer's."""

    def __init__(self, server: Server, **options: Any) -> None:
        self.server, self.options = server, options
        self.takes_video = bool(options)

    def __call__(self, request: Request) -> Timing:
        start = time.perf_counter()
        return self.send(self.body(request), start)

    def body(self, request: Request) -> bytes:
        files, kind = request.files, "image_url"
        if request.is_video and self.takes_video:
            kind = "video_url"
        elif request.is_video:
            files = [encode(image, "JPEG", quality=95) for image in request.images()]
        content = [part(file, kind) for file in files]
        content.append({"type": "text", "text": request.question})
        body = {
            "messages": [{"role": "user", "content": content}],
            **{"max_tokens": request.tokens, "ignore_eos": True, "temperature": 0},
            **{"stream": True, "stream_options": {"include_usage": True}},
            **({"merge3d": self.options} if self.options else {}),
        }
        return json.dumps(body).encode()

    def send(self, body: bytes, start: float | None = None) -> Timing:
        start, headers = start or time.perf_counter(), {"Content-Type": "application/json"}
        return self._stream(start, "/v1/chat/completions", content=body, headers=headers)

    def _stream(self, start: float, route: str, **request: Any) -> Timing:
        with self.server.http.stream("POST", route, **request) as response:
            lines = response.raise_for_status().iter_lines()
            events = [(time.perf_counter() - start, x) for x in lines if x.startswith("data: {")]
        usage = json.loads(events[-1][1].removeprefix("data: "))["usage"]
        # Both servers send their first event, the role, together with the first token.
        return Timing(events[0][0], events[-1][0], usage["prompt_tokens"])


def together(ask: Callable[[T], object], requests: Sequence[T], clients: int) -> float:
    """The seconds that so many clients take for all the requests."""
    with ThreadPoolExecutor(clients) as pool:
        start = time.perf_counter()
        list(pool.map(ask, requests))
        return time.perf_counter() - start


class Ask(Chat):
    def __call__(self, request: Request) -> Timing:
        fields = {"question": request.question, "max_tokens": request.tokens, "stream": True}
        files = [("frames", file) for file in request.files]
        return self._stream(time.perf_counter(), "/v1/ask", data=fields | self.options, files=files)


class Client(Chat):
    def __call__(self, request: Request) -> Timing:
        start, client = time.perf_counter(), merge3d_client.Client(self.server.url, self.server.key)
        scene = client.scene(request.files)
        scene.ask(request.question, max_tokens=request.tokens, **self.options).read()
        seconds = time.perf_counter() - start
        return Timing(seconds, seconds)


class Command(Chat):
    """`merge3d ask`, from the start of its process to its end."""

    def __call__(self, request: Request) -> Timing:
        flags = [f"--{re.sub('_', '-', name)}={value}" for name, value in self.options.items()]
        flags += ["--url", self.server.url, f"--max-tokens={request.tokens}"]
        with tempfile.TemporaryDirectory() as folder:
            paths = request.save(Path(folder))
            start = time.perf_counter()
            command = [MERGE3D, "ask", *map(str, paths), "-q", request.question, *flags]
            subprocess.run(command, check=True, capture_output=True)
            seconds = time.perf_counter() - start
        return Timing(seconds, seconds)
