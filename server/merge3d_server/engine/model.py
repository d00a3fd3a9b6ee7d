"""The model that vLLM runs: one of its own language models, fed with rows that are ready."""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from merge3d.backbones import family_of
from merge3d.errors import CheckpointError
from merge3d_server.adapters.engine import (
    MULTIMODAL_REGISTRY,
    IntermediateTensors,
    SupportsMRoPE,
    SupportsMultiModal,
    SupportsPP,
    WeightsMapper,
    _merge_multimodal_embeddings,
    get_pp_group,
    init_vllm_registered_model,
    maybe_prefix,
    model_class,
)
from merge3d_server.engine.item import SceneInfo, SceneProcessor, prompt_positions

_BODY = "language_model.model."


@MULTIMODAL_REGISTRY.register_processor(SceneProcessor, info=SceneInfo, dummy_inputs=lambda _: None)
class SceneModel(nn.Module, SupportsMultiModal, SupportsMRoPE, SupportsPP):
    _mark_language_model: Any  # from SupportsMultiModal
    # vLLM's loaders of quantised checkpoints read these two.
    packed_modules_mapping: ClassVar = {
        "qkv_proj": ["q_proj", "k_proj", "v_proj"],
        "gate_up_proj": ["gate_proj", "up_proj"],
    }
    hf_to_vllm_mapper = WeightsMapper(
        orig_to_new_prefix={
            "model.text_model.": _BODY,
            "model.language_model.": _BODY,
            **{f"model.{part}": _BODY + part for part in ("layers.", "embed_tokens", "norm")},
            "lm_head.": "language_model.lm_head.",
        }
    )

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        self.config, self._quantised = vllm_config.model_config.hf_config, vllm_config.quant_config
        family, prefix = family_of(self.config), maybe_prefix(prefix, "language_model")
        text = deepcopy(self.config.get_text_config())
        self._one_axis = text.rope_parameters.pop("one_axis", False)
        if self._one_axis:
            del text.rope_parameters["mrope_section"]
        self._last_position = text.max_position_embeddings - 1
        with self._mark_language_model(vllm_config):
            if family.deep_language:
                build = model_class(*family.deep_language)
                own = vllm_config.with_hf_config(text, architectures=[family.language])
                self.language_model = build(vllm_config=own, prefix=prefix)
            else:
                self.language_model = init_vllm_registered_model(
                    vllm_config, prefix=prefix, hf_config=text, architectures=[family.language]
                )
        self.make_empty_intermediate_tensors = self.language_model.make_empty_intermediate_tensors

        # A step's deep features. CUDA graphs need them to stay at one address.
        count = family.deep_rows(self.config) if get_pp_group().is_first_rank else 0
        if self.language_model.model.end_layer < count:
            raise ValueError(f"the pipeline's first stage needs {count} layers or more")
        most = vllm_config.scheduler_config.max_num_batched_tokens
        self._deep = torch.zeros(count, most, text.hidden_size)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        has_turned_experts = bool(family_of(self.config).deep_language)
        lacking = set() if self._quantised else set(self._language_tensors())

        def language() -> Iterator[tuple[str, Tensor]]:
            for name, tensor in self.hf_to_vllm_mapper.apply(weights):
                if name.startswith("language_model."):
                    lacking.discard(name := name.removeprefix("language_model."))
                    # vLLM reads Qwen3-VL's experts as the hub has them, and not as transformers 5
                    # saves them.
                    axis = {"gate_up_proj": 1, "down_proj": 2}.get(name.partition("experts.")[2])
                    turned = (
                        has_turned_experts and axis and tensor.shape[axis] != self._deep.shape[2]
                    )
                    yield name, tensor.mT if turned else tensor

        loaded = self.language_model.load_weights(language())
        if lacking:
            raise CheckpointError(f"the checkpoint lacks the tensor {min(lacking)}")
        return {f"language_model.{name}" for name in loaded}

    def _language_tensors(self) -> Iterator[str]:
        """The checkpoint's names. vLLM counts a packed q, k and v as loaded once any part is."""
        packed = self.packed_modules_mapping
        for name, _ in self.language_model.named_parameters():
            *path, module, leaf = name.split(".")
            if leaf in ("weight", "bias") and "experts" not in name:
                yield from (".".join([*path, part, leaf]) for part in packed.get(module, [module]))

    def embed_multimodal(self, scene_rows: Iterable[Tensor], **_: Any) -> list[Tensor]:
        return list(scene_rows)

    def embed_input_ids(
        self, input_ids: Tensor, multimodal_embeddings: Any = None, *, is_multimodal: Any = None
    ) -> Tensor:
        rows, width = multimodal_embeddings or [], self._deep.shape[2]
        for depth, deep in enumerate(self._deep if rows else (), 1):
            own = [each[:, depth * width : (depth + 1) * width] for each in rows]
            _merge_multimodal_embeddings(deep[: len(input_ids)], own, is_multimodal)
        first = [each[:, :width] for each in rows]
        return super().embed_input_ids(input_ids, first, is_multimodal=is_multimodal)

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
        inputs = input_ids, positions, intermediate_tensors, inputs_embeds
        if not len(deep := self._deep[:, : positions.shape[-1]]):
            return self.language_model.model(*inputs)
        added = IntermediateTensors({f"deepstack_input_embeds_{i}": x for i, x in enumerate(deep)})
        hidden = self.language_model.model(*inputs, deepstack_input_embeds=added)
        deep.zero_()
        return hidden

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.language_model.compute_logits(hidden_states)
