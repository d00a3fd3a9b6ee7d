"""The encoder processes and their queue. Nothing here imports vLLM."""
