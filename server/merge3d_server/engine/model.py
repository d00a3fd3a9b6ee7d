"""The models that vLLM runs: the library's encoders in front of one of vLLM's language models."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from vllm.model_executor.models.interfaces import SupportsMRoPE, SupportsMultiModal
from vllm.model_executor.models.utils import init_vllm_registered_model, maybe_prefix
from vllm.multimodal import MULTIMODAL_REGISTRY

from merge3d.backbones import backbone_class
from merge3d.encoder import Encoder
from merge3d.layers.weights import CheckpointError, Weights
from merge3d.scene import Scene
from merge3d_server.engine.processor import SceneInfo, SceneProcessor
from merge3d_server.job import Job
from merge3d_server.settings import MB, Settings
from merge3d_server.vllm_positions import Offsets, attach_offsets, base_positions

# SceneProcessor makes its own dummy scene, so the builder is never used.
_register = MULTIMODAL_REGISTRY.register_processor(
    SceneProcessor, info=SceneInfo, dummy_inputs=lambda info: None
)


class SceneModel(nn.Module, SupportsMultiModal, SupportsMRoPE):
    language_architecture: ClassVar[str]
    language_prefix: ClassVar[str]  # where the checkpoint keeps the language model's body
    encoder: Encoder
    _mark_language_model: Any  # from SupportsMultiModal

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        self.model_config = vllm_config.model_config
        self.config = self.model_config.hf_config
        with self._mark_language_model(vllm_config):
            self.language_model = init_vllm_registered_model(
                vllm_config,
                prefix=maybe_prefix(prefix, "language_model"),
                hf_config=self.config.get_text_config(),
                architectures=[self.language_architecture],
            )
        self.offsets = Offsets(vllm_config.scheduler_config.max_num_batched_tokens)

    @classmethod
    def get_placeholder_str(cls, modality: str, i: int) -> None:
        return None  # the chat template writes each frame's marker

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        lacking = set(self._language_tensors())
        others: dict[str, Tensor] = {}

        def language() -> Iterator[tuple[str, Tensor]]:
            for name, tensor in weights:
                lacking.discard(name)
                if name.startswith(self.language_prefix):
                    yield "model." + name.removeprefix(self.language_prefix), tensor
                elif name.startswith("lm_head."):
                    yield name, tensor
                else:
                    others[name] = tensor

        loaded = self.language_model.load_weights(language())
        if lacking:
            raise CheckpointError(f"the checkpoint lacks the tensor {min(lacking)}")
        device = next(self.parameters()).device
        backbone = backbone_class(self.config)(
            self.config, Weights(others, device, self.model_config.dtype)
        )
        self.encoder = Encoder(backbone, Settings.of(self.model_config).encoder_cache_mb * MB)
        return {f"language_model.{name}" for name in loaded}

    def _language_tensors(self) -> Iterator[str]:
        """The checkpoint's names. vLLM counts a packed q, k and v as loaded once any part is."""
        packed = self.language_model.packed_modules_mapping
        for name, _ in self.language_model.named_parameters():
            *path, module, leaf = name.replace("model.", self.language_prefix, 1).split(".")
            if leaf in ("weight", "bias"):
                yield from (".".join([*path, part, leaf]) for part in packed.get(module, [module]))

    def embed_multimodal(self, job: Tensor, pixels: Tensor, span: Tensor) -> list[Tensor]:
        asked = Job.model_validate_json(job.numpy().tobytes())
        encoder = Encoder(self.encoder.backbone, 0) if asked.profiling else self.encoder
        scene = Scene(pixels, asked.digests)
        merged = encoder.merge(scene, asked.options)
        prompt = encoder.backbone.layout.expand(asked.ids, scene.height).keep(merged.plan.kept)
        rows = self.language_model.embed_input_ids(prompt.ids.to(pixels.device))
        rows[prompt.visual] = merged.tokens
        return [attach_offsets(rows, prompt.positions)] * len(span)

    def embed_input_ids(
        self,
        input_ids: Tensor,
        multimodal_embeddings: list[Tensor] | None = None,
        *,
        is_multimodal: Tensor | None = None,
    ) -> Tensor:
        embeddings = self.language_model.embed_input_ids(input_ids)
        self.offsets.clear()
        if multimodal_embeddings and is_multimodal is not None:
            rows = torch.cat(list(multimodal_embeddings))
            embeddings[is_multimodal] = self.offsets.detach(rows, is_multimodal)
        return embeddings

    def get_mrope_input_positions(
        self, input_tokens: list[int], mm_features: list[Any]
    ) -> tuple[Tensor, int]:
        return base_positions(len(input_tokens), mm_features)

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        positions = self.offsets.add_to(positions)
        return self.language_model.model(input_ids, positions, intermediate_tensors, inputs_embeds)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.language_model.compute_logits(hidden_states)


@_register
class SmolVLMModel(SceneModel):
    language_architecture = "LlamaForCausalLM"
    language_prefix = "model.text_model."


@_register
class VGLLMModel(SceneModel):
    language_architecture = "Qwen2ForCausalLM"
    language_prefix = "model."
