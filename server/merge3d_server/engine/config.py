"""What a scene needs from vLLM's configuration, and what cannot work with one."""

from typing import Any

from merge3d_server import MODE
from merge3d_server.adapters.engine import MODELS_CONFIG_MAP, VerifyAndUpdateConfig


class SceneConfig(VerifyAndUpdateConfig):
    @staticmethod
    def verify_and_update_model_config(model_config: Any) -> None:
        model_config.tokenizer_mode = MODE
        # The processor never sees a request, so its cache would only take memory.
        model_config.multimodal_config.mm_processor_cache_gb = 0
        if model_config.is_moe:  # transformers always does this, and no longer saves the key
            vars(model_config.hf_text_config).setdefault("norm_topk_prob", True)
        if not model_config.uses_mrope:
            # vLLM lets only M-RoPE models choose their positions. `SceneModel` takes this back.
            text = model_config.hf_text_config
            text.rope_parameters |= {"mrope_section": [text.head_dim // 2, 0, 0], "one_axis": True}
            model_config.model_arch_config = model_config.get_model_arch_config()

    @staticmethod
    def verify_and_update_config(vllm_config: Any) -> None:
        model, parallel = vllm_config.model_config, vllm_config.parallel_config
        media = model.multimodal_config
        speculation = vllm_config.speculative_config
        if model.is_hybrid:
            MODELS_CONFIG_MAP[model.hf_config.architectures[1]].verify_and_update_config(
                vllm_config
            )
        pixels = "the encoders must read every frame of a scene together"
        refusals = [
            (
                speculation and speculation.method != "ngram",
                "speculative decoding other than ngram",
                "no other drafter is known to follow the merged tokens' positions",
            ),
            (
                speculation and model.is_hybrid and vllm_config.device_config.device_type == "cpu",
                "speculative decoding of Qwen3.5 on a CPU",
                "its states would have to be rolled back",
            ),
            (parallel.use_ubatching, "micro-batching", "it is not known to keep the answers"),
            (model.enable_prompt_embeds, "--enable-prompt-embeds", "no route takes embeddings"),
            (media.enable_mm_embeds, "--enable-mm-embeds", pixels),
            (media.language_model_only, "--language-model-only", pixels),
            (media.limit_per_prompt, "--limit-mm-per-prompt", "use --max-frames"),
            (media.media_io_kwargs, "--media-io-kwargs", "use --video-frames"),
            (media.mm_processor_kwargs, "--mm-processor-kwargs", "use --max-frame-tokens"),
            (media.video_pruning_rate, "--video-pruning-rate", "use --retention"),
            (
                vllm_config.compilation_config.cudagraph_mm_encoder,
                "cudagraph_mm_encoder",
                "the engine runs no encoder",
            ),
            (
                vllm_config.load_config.load_format == "dummy",
                "--load-format dummy",
                "the encoders are built from the checkpoint's tensors",
            ),
        ]
        for asked, feature, reason in refusals:
            if asked:
                raise ValueError(f"Merge3D cannot run with {feature}: {reason}")
