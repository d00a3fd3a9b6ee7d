"""Checkpoint tensors, and modules filled from them."""

from collections.abc import Callable, Mapping
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeVar

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from torch import Tensor, nn

from merge3d.errors import CheckpointError

M = TypeVar("M", bound=nn.Module)


def default_dtype(device: torch.device) -> torch.dtype:
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16


def read_checkpoint(model: str, **hub: Any) -> dict[str, Tensor]:
    """Every tensor of a folder or a hub model, mapped from disk."""
    load_pickle = partial(torch.load, map_location="cpu", weights_only=True, mmap=True)
    formats: dict[str, Any] = {"*.safetensors": load_file, "pytorch_model*.bin": load_pickle}
    for pattern, load in formats.items():
        local = Path(model).is_dir()
        folder = model if local else str(snapshot_download(model, allow_patterns=pattern, **hub))
        if files := sorted(Path(folder).glob(pattern)):
            return {name: tensor for file in files for name, tensor in load(file).items()}
    raise CheckpointError(f"{model} holds no weights: {' or '.join(formats)}")


def fingerprint(tensors: Mapping[str, Tensor]) -> str:
    """Tells a checkpoint from its fine-tunes, under any name, by each tensor's start."""
    starts = (tensor.flatten()[:64].float().numpy().tobytes() for tensor in tensors.values())
    return sha256(b"".join(sorted(starts))).hexdigest()


class Weights:
    """Hands out tensors on the model's device and dtype, and notes which were used."""

    def __init__(
        self, tensors: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype
    ) -> None:
        self.device, self.dtype = device, dtype
        self.unused = set(tensors)
        self._tensors = tensors

    def prefix(self, part: str) -> str:
        """Where a part's tensors are. transformers has saved them with `model.` and without."""
        nested = any(name.startswith(f"model.{part}") for name in self._tensors)
        return f"model.{part}" if nested else part

    def take(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise CheckpointError(f"the checkpoint lacks the tensor {name}")
        if self._tensors[name].element_size() < 2:
            raise CheckpointError(f"{name} is quantised: only the language model may be")
        self.unused.discard(name)
        return self._tensors[name].to(self.device, self.dtype)

    def build(self, make: Callable[[], M], source: str | Callable[[str], Tensor]) -> M:
        """Make a module with no initial values, and fill it. `source` is a prefix or a look-up."""
        with torch.device("meta"):
            module = make()
        state = {}
        for name, empty in module.state_dict().items():
            state[name] = self.take(source + name) if isinstance(source, str) else source(name)
            if state[name].shape != empty.shape:
                raise CheckpointError(
                    f"the tensor {source if isinstance(source, str) else ''}{name} has shape "
                    f"{list(state[name].shape)}, but the config implies {list(empty.shape)}"
                )
        module.load_state_dict(state, assign=True)
        return module.eval().requires_grad_(False)
