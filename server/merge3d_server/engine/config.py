"""What a scene needs from vLLM's configuration, and what cannot work with one."""

from typing import Any

from vllm.model_executor.models.config import VerifyAndUpdateConfig

from merge3d_server import MODE, SMOLVLM


class SceneConfig(VerifyAndUpdateConfig):
    @staticmethod
    def verify_and_update_model_config(model_config: Any) -> None:
        model_config.tokenizer_mode = MODE
        # With vLLM's processor cache, a request refused after processing breaks the next one.
        model_config.multimodal_config.mm_processor_cache_gb = 0
        if model_config.architecture == SMOLVLM:
            # Only M-RoPE models may choose positions. With three equal axes it is plain RoPE.
            text = model_config.hf_config.text_config
            third = text.head_dim // 6
            text.rope_parameters["mrope_section"] = [text.head_dim // 2 - 2 * third, third, third]
            model_config.model_arch_config = model_config.get_model_arch_config()

    @staticmethod
    def verify_and_update_config(vllm_config: Any) -> None:
        model, parallel = vllm_config.model_config, vllm_config.parallel_config
        media = model.multimodal_config
        positions = "it would not see the merged tokens' positions"
        pixels = "the encoders must read every frame of a scene together"
        refusals = [
            (parallel.pipeline_parallel_size > 1, "pipeline parallelism", positions),
            (vllm_config.speculative_config, "speculative decoding", positions),
            (parallel.use_ubatching, "micro-batching", positions),
            (model.enable_prompt_embeds, "--enable-prompt-embeds", positions),
            (media.enable_mm_embeds, "--enable-mm-embeds", pixels),
            (media.language_model_only, "--language-model-only", pixels),
            (media.limit_per_prompt, "--limit-mm-per-prompt", "use --max-frames"),
            (media.media_io_kwargs, "--media-io-kwargs", "use --video-frames"),
            (media.mm_processor_kwargs, "--mm-processor-kwargs", "each model has one frame size"),
            (media.video_pruning_rate, "--video-pruning-rate", "use --retention"),
            (
                vllm_config.compilation_config.cudagraph_mm_encoder,
                "cudagraph_mm_encoder",
                "the merge depends on the data",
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
