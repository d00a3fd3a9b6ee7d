"""A stage of layers on an x86 CPU, through OpenVINO: its kernels are faster than PyTorch's.

Each shape is compiled at its first use, since only fixed shapes get fused kernels. That takes no
C++ compiler.
"""

import platform
import sys
import threading
import warnings
from collections.abc import Callable
from copy import deepcopy
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.activations import GELUTanh

from merge3d.layers.attention import Attention
from merge3d.layers.stack import Runner, Stage
from merge3d.layers.steps import Steps, finish
from merge3d.layers.weights import Weights

PRECISIONS = {torch.float32: "f32", torch.bfloat16: "bf16"}
SHAPES = 12  # compiled ones that a stage keeps, each with its own copy of the weights
WEIGHT_STEPS = 63  # 7 bits: without VNNI, two products of 8 bits would overflow their sum


def can_export(weights: Weights) -> bool:
    on_x86 = weights.device.type == "cpu" and platform.machine() == "x86_64"
    return on_x86 and weights.dtype in PRECISIONS


def fastest_runner(weights: Weights) -> Callable[[Stage], Runner]:
    if can_export(weights):
        return partial(Exported, precision=PRECISIONS[weights.dtype])
    return lambda stage: stage.run


@cache
def openvino() -> Any:
    """The package, without its telemetry: otherwise the import alone reports to Google."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    return openvino


def compile_for_cpu(model: Any, precision: str) -> Any:
    settings = {
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,  # the cores are shared with the engine
    }
    return openvino().compile_model(model, "CPU", settings)


class Exported:
    """A `Runner`. Lossy work runs in int8."""

    def __init__(self, stage: Stage, precision: str) -> None:
        self._stage, self._precision, self._lock = stage, precision, threading.Lock()
        self._convert, self._compile = cache(self._converted), lru_cache(SHAPES)(self._compiled)

    def __call__(self, x: Tensor, attention: Attention, lossy: bool) -> Steps[Tensor]:
        inputs = [x.float()] if attention.size is None else [x.float(), attention.size]
        frames = []
        for frame in zip(*(each.contiguous().split(1) for each in inputs), strict=True):
            with self._lock:
                run = self._compile(tuple(each.shape for each in frame), attention.observe, lossy)
                outputs = run([each.numpy() for each in frame], share_inputs=True).values()
            frames.append(map(torch.from_numpy, outputs))
            yield
        y, *seen = map(torch.cat, zip(*frames, strict=True))
        attention.seen = tuple(seen)
        return y.to(x.dtype)

    def _compiled(self, shapes: tuple[torch.Size, ...], observe: bool, int8: bool) -> Any:
        model = self._convert(shapes[0][-1], len(shapes), observe, int8).clone()
        model.reshape(dict(enumerate(map(list, shapes))))
        return compile_for_cpu(model, self._precision)

    @torch.inference_mode(False)
    def _converted(self, width: int, inputs: int, observe: bool, int8: bool) -> Any:
        shared = {id(p): nn.Parameter(p.data.float(), False) for p in self._stage.parameters()}
        stage = deepcopy(self._stage, shared)  # type: ignore[arg-type]
        for name, module in list(stage.named_modules()):
            if int8 and isinstance(module, nn.Linear):
                stage.set_submodule(name, _Int8Linear(module))
            elif isinstance(module, GELUTanh) and (int8 or self._precision == "f32"):
                stage.set_submodule(name, _SigmoidGELU())
        example = torch.ones(1, 4, width), torch.ones(1, 4)
        with warnings.catch_warnings(action="ignore"):  # the tracer's, about Python's numbers
            return openvino().convert_model(_Traced(stage, observe), example_input=example[:inputs])


class _Traced(nn.Module):
    def __init__(self, stage: Stage, observe: bool) -> None:
        super().__init__()
        self.stage, self._observe = stage, observe

    def forward(self, x: Tensor, size: Tensor | None = None) -> tuple[Tensor, ...]:
        attention = Attention(size, self._observe)
        return finish(self.stage.run(x, attention)), *attention.seen


class _Int8Linear(nn.Module):
    """One scale for each token and each output channel, so it needs no calibration."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight = linear.weight[..., None, None]
        scale = weight.abs().amax(1, keepdim=True).clamp_min(1e-12) / WEIGHT_STEPS
        self.weight = nn.Buffer((weight / scale).round().to(torch.int8))
        self.scale, self.bias = nn.Buffer(scale), linear.bias

    def forward(self, x: Tensor) -> Tensor:
        peak = x.abs().amax(-1, keepdim=True) + 1e-12
        x = torch.fake_quantize_per_tensor_affine(x / peak, 1 / 127, 128, 0, 255)
        # As a 1x1 convolution: on AVX2, OpenVINO's int8 matrix product is no faster than float32.
        y = F.conv2d(x[:, None].permute(0, 3, 1, 2), self.weight.float() * self.scale)
        return y.permute(0, 2, 3, 1)[:, 0] * peak + self.bias


class _SigmoidGELU(nn.Module):
    """The same function as GELU with tanh, in a third of the time on AVX2."""

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(x * (1.5957691216 + 0.0713548163 * x * x))
