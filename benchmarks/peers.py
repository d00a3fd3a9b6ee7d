"""What users could run in our place, each set up for speed, with tiling off as we have it."""

import json
import shlex
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoProcessor, SmolVLMForConditionalGeneration

from benchmarks.interfaces import Request, Timing
from merge3d.backbones import CPU_MODEL
from merge3d.backbones.layout import FRAME_TOKENS
from merge3d.layers.export import PRECISIONS, openvino
from merge3d_server import allocator
from merge3d_server.machine.cpu import cpu_environment
from tests.support.servers import Server

SLOTS, SLOT_TOKENS = 8, 4608


def stock_vllm(dtype: str, flags: str, model: object = CPU_MODEL) -> Server:
    command: list[object] = [sys.executable, "-m", "vllm.entrypoints.openai.api_server"]
    command += ["--model", model, "--host", "127.0.0.1", "--dtype", dtype]
    if model == CPU_MODEL:
        command += ["--mm-processor-kwargs", json.dumps({"do_image_splitting": False})]
    else:
        size = {"shortest_edge": 2**16, "longest_edge": FRAME_TOKENS * 32 * 32}
        command += ["--mm-processor-kwargs", json.dumps({"images_kwargs": {"size": size}})]
    limits = {"image": 64, "video": int(model != CPU_MODEL)}
    command += ["--limit-mm-per-prompt", json.dumps(limits), *shlex.split(flags)]
    tuning = allocator.VARIABLES if torch.cuda.is_available() else cpu_environment()
    return Server(command, tuning | {"VLLM_PLUGINS": "", "VLLM_NO_USAGE_STATS": "1"}, timeout=1800)


def llama_cpp(folder: Path, dtype: str) -> Server:
    """`folder` is build-llama.sh's."""
    command: list[object] = [folder / "build/bin/llama-server", "--host", "127.0.0.1"]
    command += ["-m", folder / f"model-{dtype}.gguf", "--mmproj", folder / f"mmproj-{dtype}.gguf"]
    command += ["-t", torch.get_num_threads(), "-np", SLOTS, "-c", SLOTS * SLOT_TOKENS]
    return Server([*command, "--cache-ram", 0], timeout=1800)


class OpenVINO:
    """transformers' modules in this process. Only the tower and the prefill are timed."""

    def __init__(self, dtype: str) -> None:
        self._processor = AutoProcessor.from_pretrained(CPU_MODEL, do_image_splitting=False)
        model = SmolVLMForConditionalGeneration.from_pretrained(
            CPU_MODEL, dtype=torch.float32
        ).requires_grad_(False)
        self._embed, self._frame_id = model.get_input_embeddings(), model.config.image_token_id
        settings = {"INFERENCE_PRECISION_HINT": PRECISIONS[getattr(torch, dtype)]}

        def compiled(module: nn.Module, example: Tensor, shape: list[int]) -> Any:
            with warnings.catch_warnings(action="ignore"):
                converted = openvino().convert_model(module, example_input=example, input=[shape])
            return openvino().compile_model(converted, "CPU", settings)

        side, width = model.config.vision_config.image_size, self._embed.embedding_dim
        self._tower = compiled(_Tower(model), torch.ones(1, 3, side, side), [1, 3, side, side])
        self._prefill = compiled(_Prefill(model), torch.ones(1, 9, width), [1, -1, width])
        self.first_token = ""

    def __call__(self, request: Request) -> Timing:
        images = request.images()
        content = [*[{"type": "image"}] * len(images), {"type": "text", "text": request.question}]
        text = self._processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        inputs = self._processor(text=text, images=[images], return_tensors="pt")
        start, rows = time.perf_counter(), self._embed(inputs.input_ids)
        frames = [self._tower(pixels[None].numpy())[0][0] for pixels in inputs.pixel_values[0]]
        rows[inputs.input_ids == self._frame_id] = torch.cat(list(map(torch.from_numpy, frames)))
        token = self._prefill(rows.numpy())[0].argmax()
        seconds = time.perf_counter() - start
        self.first_token = self._processor.decode(token)
        return Timing(seconds, seconds, rows.shape[1])


class _Tower(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.vision, self.connector = model.model.vision_model, model.model.connector

    def forward(self, pixels: Tensor) -> Tensor:
        embeddings = self.vision.embeddings
        x = embeddings.patch_embedding(pixels).flatten(2).transpose(1, 2)
        x = self.vision.encoder(x + embeddings.position_embedding.weight).last_hidden_state
        return self.connector(self.vision.post_layernorm(x))


class _Prefill(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.body, self.head = model.model.text_model, model.lm_head

    def forward(self, x: Tensor) -> Tensor:
        rotary = self.body.rotary_emb(x, torch.arange(x.shape[1])[None])
        for layer in self.body.layers:
            x = layer(x, position_embeddings=rotary)
        return self.head(self.body.norm(x[:, -1]))
