"""The model that vLLM runs: one of its own language models, fed with rows that are ready."""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.models.interfaces import SupportsMRoPE, SupportsMultiModal, SupportsPP
from vllm.model_executor.models.utils import init_vllm_registered_model, maybe_prefix
from vllm.multimodal import MULTIMODAL_REGISTRY

from merge3d.backbones import backbone_class
from merge3d.errors import CheckpointError
from merge3d_server.engine.item import SceneInfo, SceneProcessor, prompt_positions


@MULTIMODAL_REGISTRY.register_processor(SceneProcessor, info=SceneInfo, dummy_inputs=lambda _: None)
class SceneModel(nn.Module, SupportsMultiModal, SupportsMRoPE, SupportsPP):
    _mark_language_model: Any  # from SupportsMultiModal

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        self.config = vllm_config.model_config.hf_config
        architecture, self._prefix = backbone_class(self.config).language
        text = deepcopy(self.config.get_text_config())
        self._one_axis = text.rope_parameters.pop("one_axis", False)
        if self._one_axis:
            del text.rope_parameters["mrope_section"]
        self._last_position = text.max_position_embeddings - 1
        with self._mark_language_model(vllm_config):
            self.language_model = init_vllm_registered_model(
                vllm_config,
                prefix=maybe_prefix(prefix, "language_model"),
                hf_config=text,
                architectures=[architecture],
            )
        self.make_empty_intermediate_tensors = self.language_model.make_empty_intermediate_tensors

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        lacking = set(self._language_tensors())

        def language() -> Iterator[tuple[str, Tensor]]:
            for name, tensor in weights:
                lacking.discard(name)
                if name.startswith((self._prefix, "lm_head.")):
                    yield name.replace(self._prefix, "model.", 1), tensor

        loaded = self.language_model.load_weights(language())
        if lacking:
            raise CheckpointError(f"the checkpoint lacks the tensor {min(lacking)}")
        return {f"language_model.{name}" for name in loaded}

    def _language_tensors(self) -> Iterator[str]:
        """The checkpoint's names. vLLM counts a packed q, k and v as loaded once any part is."""
        packed = self.language_model.packed_modules_mapping
        for name, _ in self.language_model.named_parameters():
            *path, module, leaf = name.replace("model.", self._prefix, 1).split(".")
            if leaf in ("weight", "bias"):
                yield from (".".join([*path, part, leaf]) for part in packed.get(module, [module]))

    def embed_multimodal(self, scene_rows: Iterable[Tensor], **_: Any) -> list[Tensor]:
        return list(scene_rows)

    def get_mrope_input_positions(
        self, input_tokens: list[int], mm_features: list[Any]
    ) -> tuple[Tensor, int]:
        return prompt_positions(len(input_tokens), mm_features)

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        if self._one_axis:
            # Speculated tokens may lie past the last position. They are never part of an answer.
            positions = positions[0].clamp_(max=self._last_position)
        return self.language_model.model(input_ids, positions, intermediate_tensors, inputs_embeds)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.language_model.compute_logits(hidden_states)
