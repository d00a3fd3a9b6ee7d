"""The ways to get an answer that the speed benchmark compares, behind one interface."""

import io
import json
import re
import subprocess
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import av
import torch
from PIL import Image
from transformers import AutoProcessor, SmolVLMForConditionalGeneration
from transformers.generation.streamers import BaseStreamer

from merge3d.media.files import evenly_spaced
from merge3d.media.limits import Limits
from tests.support.samples import encode, part
from tests.support.servers import MERGE3D, Server

QUESTION = "Describe this room in detail."


class Request(NamedTuple):
    files: Sequence[bytes]  # images, or one MP4
    question: str = QUESTION
    tokens: int = 1  # always generated in full

    @property
    def is_video(self) -> bool:
        return self.files[0][4:8] == b"ftyp"

    def images(self) -> list[Image.Image]:
        """What a script does before it calls a peer: neither takes a video as frames."""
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
    """Chat completions: ours if there are `options`, or else stock vLLM's."""

    def __init__(self, server: Server, **options: Any) -> None:
        self.server, self.options = server, options

    def __call__(self, request: Request) -> Timing:
        start, files, kind = time.perf_counter(), request.files, "image_url"
        if request.is_video and self.options:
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
        return self._stream(start, "/v1/chat/completions", json=body)

    def together(self, requests: Sequence[Request]) -> None:
        with ThreadPoolExecutor(len(requests)) as clients:
            list(clients.map(self, requests))

    def _stream(self, start: float, route: str, **request: Any) -> Timing:
        with self.server.http.stream("POST", route, **request) as response:
            lines = response.raise_for_status().iter_lines()
            events = [(time.perf_counter() - start, x) for x in lines if x.startswith("data: {")]
        usage = json.loads(events[-1][1].removeprefix("data: "))["usage"]
        # vLLM sends its first event, the role, together with the first token.
        return Timing(events[0][0], events[-1][0], usage["prompt_tokens"])


class Ask(Chat):
    def __call__(self, request: Request) -> Timing:
        fields = {"question": request.question, "max_tokens": request.tokens, "stream": True}
        files = [("frames", file) for file in request.files]
        return self._stream(time.perf_counter(), "/v1/ask", data=fields | self.options, files=files)


class Command(Chat):
    """`merge3d ask`, from the start of its process to its end."""

    def __call__(self, request: Request) -> Timing:
        flags = [f"--{re.sub('_', '-', name)}={value}" for name, value in self.options.items()]
        flags += ["--url", self.server.url, f"--max-tokens={request.tokens}"]
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, str(index)) for index in range(len(request.files))]
            for path, file in zip(paths, request.files, strict=True):
                path.write_bytes(file)
            start = time.perf_counter()
            command = [MERGE3D, "ask", *map(str, paths), "-q", request.question, *flags]
            subprocess.run(command, check=True, capture_output=True)
            seconds = time.perf_counter() - start
        return Timing(seconds, seconds)


class Generate:
    """transformers' `generate` in this process, with tiling off as in the servers."""

    def __init__(self, model: str, dtype: str) -> None:
        self._processor = AutoProcessor.from_pretrained(model, do_image_splitting=False)
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self._model = SmolVLMForConditionalGeneration.from_pretrained(model, dtype=dtype).to(device)

    def __call__(self, *requests: Request) -> Timing:
        """Several requests make one batch, which needs prompts of one length."""
        clock, images = _Clock(), [request.images() for request in requests]
        texts = [
            self._processor.apply_chat_template(
                [{"role": "user", "content": [*[{"type": "image"}] * len(frames), text]}],
                add_generation_prompt=True,
            )
            for frames, request in zip(images, requests, strict=True)
            for text in [{"type": "text", "text": request.question}]
        ]
        inputs = self._processor(text=texts, images=images, return_tensors="pt")
        inputs = inputs.to(self._model.device, self._model.dtype)
        lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), requests[0].tokens)
        self._model.generate(**inputs, **lengths, do_sample=False, streamer=clock)
        return Timing(clock.times[1], clock.times[-1], inputs["input_ids"].shape[1])

    def together(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self(request)


class _Clock(BaseStreamer):
    """The times of the prompt and then of each token."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self.times: list[float] = []

    def put(self, value: Any) -> None:
        self.times.append(time.perf_counter() - self._start)

    def end(self) -> None:
        pass
