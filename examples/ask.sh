#!/bin/sh
# sh ask.sh FIRST.jpg SECOND.jpg
curl --silent --show-error --fail-with-body --no-buffer \
  "${MERGE3D_URL:-http://127.0.0.1:8000}/v1/ask" \
  --header "Authorization: Bearer ${MERGE3D_API_KEY:-none}" \
  --form "frames=@\"$1\"" --form "frames=@\"$2\"" \
  --form-string "question=What is in this room?" \
  --form retention=0.3 --form temperature=0 --form max_tokens=32 --form stream=true
