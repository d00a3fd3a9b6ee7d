#!/bin/sh
# sh lmms_eval.sh MODEL TASKS [lmms-eval's own flags]
# Runs TASKS at each of $RATIOS, against the server at $MERGE3D_URL, into $RESULTS/RATIO.
set -eu
model=$1 tasks=$2
shift 2
export OPENAI_API_BASE="${MERGE3D_URL:-http://127.0.0.1:8000}/v1"
export OPENAI_API_KEY="${MERGE3D_API_KEY:-none}"
for ratio in ${RATIOS:-1 0.3 0.1 0.05}; do
  python -m lmms_eval --model openai --model_args "model=$model@$ratio,max_frames_num=32" \
    --include_path "$(dirname "$0")/lmms_tasks" \
    --tasks "$tasks" --log_samples --output_path "${RESULTS:-results}/$ratio" "$@"
done
