"""All that runs inside vLLM's engine."""
