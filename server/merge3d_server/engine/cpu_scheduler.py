"""vLLM's scheduler, with short prefill steps while someone is reading an answer.

A stream gets one token a step, and on a CPU a scene's prefill in one step takes seconds. Short
steps read the weights more often, so a prompt with no stream beside it is left whole.
"""

import math
import time
from typing import Any

from merge3d_server.adapters.engine import Scheduler

STEP_SECONDS = 0.3
FIRST_CHUNK = 32  # prompt tokens in a step, until such a step has been timed
LEAST_SHARE = 16  # of those, for each prompt


class CpuScheduler(Scheduler):
    _chunk, _started = FIRST_CHUNK, -math.inf

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        streams = sum(r.num_computed_tokens >= r.num_prompt_tokens for r in self.running)
        prompts = len(self.running) + len(self.waiting) - streams
        if streams and prompts:
            pace = STEP_SECONDS / (time.perf_counter() - self._started)  # 0 before the first step
            self._chunk = max(
                FIRST_CHUNK, min(int(self._chunk * min(pace, 1.5)), self.max_num_scheduled_tokens)
            )
            share, self._started = max(LEAST_SHARE, self._chunk // prompts), time.perf_counter()
        else:
            share, self._chunk, self._started = 0, FIRST_CHUNK, -math.inf
        self.scheduler_config.long_prefill_token_threshold = share
        return super().schedule(*args, **kwargs)
