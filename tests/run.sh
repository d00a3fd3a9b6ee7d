#!/usr/bin/env bash
# The whole suite, as two halves at once. With arguments for pytest, it runs in one process.
set -uo pipefail
if (($#)); then exec .venv/bin/pytest "$@"; fi

log=$(mktemp)
trap 'rm -f "$log"' EXIT
export OMP_NUM_THREADS=1 VLLM_CPU_OMP_THREADS_BIND=nobind  # each half has a core
.venv/bin/pytest -m "not slow and second_half" -p no:cacheprovider >"$log" 2>&1 &
other=$!
.venv/bin/pytest -m "not slow and not second_half"
first=$?
wait "$other"
second=$?
cat "$log"
exit $((first || second))
