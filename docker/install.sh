#!/bin/sh
# Add the plugin to the Python that already holds vLLM. Its PyTorch and vLLM stay as they are.
set -eu
uv pip install --python "$(command -v python3)" --break-system-packages --no-cache \
  --compile-bytecode "$1[server]"
