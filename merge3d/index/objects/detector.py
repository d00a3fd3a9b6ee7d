"""An open-vocabulary detector, OWL-ViT or OWLv2, as vectors that do not depend on the query.

A box's logit for a text is the product of their vectors.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import AutoModelForZeroShotObjectDetection

from merge3d.index.model import Inputs, Preprocessor
from merge3d.layers.linear import pack_linears
from merge3d.layers.steps import Steps

DETECTOR = "google/owlvit-base-patch32"
FAMILIES = "owlvit", "owlv2"
BOXES = 100  # of a view: those most like some thing. They hold 99% of those that queries find


class DetectorPreprocessor(Preprocessor):
    role = "the detector"

    @property
    def pads(self) -> bool:
        """Whether boxes are shares of a square with the picture in its corner."""
        return self.model_type == "owlv2"

    def _check(self, config: Any) -> None:
        if config.model_type not in FAMILIES:
            raise ValueError(f"it is {config.model_type}, and not OWL-ViT or OWLv2")


class Detector:
    def __init__(self, name: str, device: torch.device, dtype: torch.dtype) -> None:
        model = AutoModelForZeroShotObjectDetection.from_pretrained(name, dtype=dtype)
        self._model = model.to(device).requires_grad_(False)
        self._tower = model.base_model.vision_model
        pack_linears(self._tower.encoder)

    def __call__(self, inputs: Inputs) -> Steps[Tensor]:
        """In float16: [B, D + 1] for texts, and [B, BOXES * (D + 1 + 4)] for pictures."""
        model = self._model
        if "input_ids" in inputs:
            given = {name: values.to(model.device) for name, values in inputs.items()}
            vectors = F.normalize(model.base_model.get_text_features(**given).pooler_output)
            return F.pad(vectors, (0, 1), value=1).half().cpu()
        x = self._tower.embeddings(inputs["pixel_values"].to(model.device, model.dtype))
        x = self._tower.pre_layernorm(x)
        for layer in self._tower.encoder.layers:
            x = layer(x, None)
            yield
        x = self._tower.post_layernorm(x)
        return self._boxes(model.layer_norm(x[:, 1:] * x[:, :1])).half().cpu().flatten(1)

    def _boxes(self, patches: Tensor) -> Tensor:
        """Each is its vector, and then its centre and size as shares of the picture."""
        model, head = self._model, self._model.class_head
        scale = F.elu(head.logit_scale(patches).float()) + 1
        vectors = F.normalize(head.dense0(patches).float(), dim=-1) * scale
        bias = head.logit_shift(patches).float() * scale
        places = torch.sigmoid(model.box_head(patches).float() + model.box_bias.float())
        has_own = hasattr(model, "objectness_head")
        likeness = model.objectness_head(patches).float() if has_own else bias
        best = likeness.argsort(dim=1, descending=True, stable=True)[:, :BOXES]
        boxes = torch.cat([vectors, bias, places], dim=-1).take_along_dim(best, dim=1)
        return F.pad(boxes, (0, 0, 0, BOXES - boxes.shape[1]), value=0)
