#!/bin/sh
# sh load.sh MODEL [flags of vllm bench serve]
# 8 clients send unseen scenes of six 640x480 frames, at retention 0.1.
set -eu
model=$1
shift
OPENAI_API_KEY="${MERGE3D_API_KEY:-none}" vllm bench serve \
  --base-url "${MERGE3D_URL:-http://127.0.0.1:8000}" \
  --backend openai-chat --endpoint /v1/chat/completions --model "$model" \
  --dataset-name random-mm --random-mm-bucket-config '{(480, 640, 1): 1.0}' \
  --random-mm-base-items-per-request 6 --random-mm-limit-mm-per-prompt '{"image": 6, "video": 0}' \
  --random-input-len 32 --random-output-len 128 --num-prompts 32 --max-concurrency 8 \
  --extra-body '{"merge3d": {"retention": 0.1}}' "$@"
