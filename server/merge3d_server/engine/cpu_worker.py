"""vLLM's CPU worker, without its crashes on seeded requests and on pipeline parallelism."""

from typing import Any

from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    def _should_warm_up_model(self) -> bool:
        """Only the warm-up allocates the buffers between a pipeline's stages."""
        return self.parallel_config.pipeline_parallel_size > 1 or super()._should_warm_up_model()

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
