"""vLLM's CPU worker, with a faster step, and no crash on seeds or on pipeline parallelism."""

import ctypes
import os
from typing import Any

import torch

from merge3d_server import BLOCKTIME
from merge3d_server.adapters.engine import CPUWorker, get_pp_group
from merge3d_server.engine.cpu_linear_attention import use_float32_kernels
from merge3d_server.engine.cpu_replay import Replay, use_fused_kernels


class CpuWorker(CPUWorker):
    def load_model(self, **keywords: Any) -> None:
        """vLLM allocates a later pipeline stage's inputs in its warm-up, which eager runs skip."""
        super().load_model(**keywords)
        _stop_spinning()
        runner, config = self.model_runner, self.vllm_config
        if self.model_config.is_hybrid and self.model_config.dtype == torch.float32:
            use_float32_kernels(runner.model)
        if self.model_config.enforce_eager:
            torch.compiler.set_stance("force_eager")  # vLLM's sampler would need a C++ compiler
            use_fused_kernels(runner.model)
            # These act in Python, or choose their kernels anew, at every step.
            unrecordable = config.lora_config, config.kv_transfer_config, config.quant_config
            alone = self.parallel_config.world_size == 1
            is_plain = not (self.model_config.is_moe or self.model_config.is_hybrid)
            if alone and is_plain and not any(unrecordable):
                body = runner.model.language_model.model
                body.forward = Replay(body.forward)
        if not get_pp_group().is_first_rank:
            runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
                runner.max_num_tokens, self.model_config.dtype, self.device
            )

    def sample_tokens(self, grammar_output: Any) -> Any:
        """vLLM samples after every chunk, then rewinds the generator: a CPU's cannot be rewound.

        So a request's generator is set aside until its prompt is complete.
        """
        if self.use_v2_model_runner:  # which has no generators
            return super().sample_tokens(grammar_output)
        generators = self.model_runner.input_batch.generators
        unfinished = self.model_runner.discard_request_mask.np
        aside = {row: generators.pop(row) for row in list(generators) if unfinished[row]}
        try:
            return super().sample_tokens(grammar_output)
        finally:
            generators.update(aside)


def _stop_spinning() -> None:
    """vLLM overwrites KMP_BLOCKTIME for a worker that has its own process."""
    set_defaults = getattr(ctypes.CDLL(None), "kmp_set_defaults", None)  # only in Intel's OpenMP
    if set_defaults:
        set_defaults(f"KMP_BLOCKTIME={os.environ[BLOCKTIME]}".encode())
