"""The image-text model that gives frames and texts their vectors."""

import threading
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import AutoConfig, AutoModel, AutoProcessor

from merge3d.errors import CheckpointError
from merge3d.layers.linear import pack_linears
from merge3d.layers.similarity import unit
from merge3d.layers.steps import Steps
from merge3d.layers.weights import fingerprint, read_checkpoint

CHECKPOINT = "google/siglip-base-patch16-224"
CPU_BATCH = 2  # frames in one step. More are hardly faster, and keep a question waiting
Inputs = dict[str, Tensor]
"""A batch of images or of texts, as the model takes it."""


class Preprocessor:
    """The model's side that needs no weights in memory."""

    role = "the index model"

    def __init__(self, name: str) -> None:
        try:
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
            self._check(config)
            self.model_type = config.model_type
            self._length = config.text_config.max_position_embeddings
            processor = AutoProcessor.from_pretrained(name, trust_remote_code=False)
            self._images, self._tokenizer = processor.image_processor, processor.tokenizer
            facts = fingerprint(read_checkpoint(name)) + self._images.to_json_string()
        except (OSError, ValueError, AttributeError, KeyError, ImportError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise CheckpointError(f"{self.role} {name} cannot be loaded: {reason}") from None
        self.key = sha256(facts.encode()).hexdigest()[:16]  # equal for models with equal vectors
        self._lock = threading.Lock()  # the tokenizer is not for two threads at once

    def image(self, image: Image.Image) -> Inputs:
        return dict(self._images([image], return_tensors="pt"))

    def texts(self, texts: Sequence[str]) -> Inputs:
        """In lower case and padded in full, as SigLIP was trained."""
        starts = [text[: 16 * self._length].lower() for text in texts]
        padding: dict[str, Any] = {"padding": "max_length", "max_length": self._length}
        with self._lock:
            return dict(self._tokenizer(starts, truncation=True, return_tensors="pt", **padding))

    def _check(self, config: Any) -> None:
        if not hasattr(AutoModel._model_mapping[type(config)], "get_image_features"):
            raise ValueError(f"{config.model_type} gives images no vectors")


class Embedder:
    def __init__(self, name: str, device: torch.device, dtype: torch.dtype, batch: int) -> None:
        model = AutoModel.from_pretrained(name, dtype=dtype, trust_remote_code=False)
        self._model, self._batch = model.to(device).requires_grad_(False), max(batch, CPU_BATCH)
        for part, module in self._model.named_modules():
            if part.endswith("encoder.layers"):
                pack_linears(module)

    def __call__(self, inputs: Inputs) -> Steps[Tensor]:
        """Unit vectors [B, D], in the float16 that an index keeps."""
        model, is_text = self._model, "input_ids" in inputs
        embed = model.get_text_features if is_text else model.get_image_features
        count = len(next(iter(inputs.values())))
        batch = count if is_text else self._batch
        vectors = []
        for start in range(0, count, batch):
            some = {}
            for name, values in inputs.items():
                dtype = model.dtype if values.is_floating_point() else values.dtype
                some[name] = values[start : start + batch].to(model.device, dtype)
            vectors.append(unit(embed(**some).pooler_output).half().cpu())
            yield
        return torch.cat(vectors)
