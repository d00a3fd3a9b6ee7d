#!/bin/sh
# The user that the server runs as. Its home holds the weights and vLLM's compilation cache.
set -eu
useradd --uid 10001 --home-dir /cache --create-home merge3d
