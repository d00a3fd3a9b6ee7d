#!/usr/bin/env bash
# Programs that the deployment, browser and JavaScript tests use. A test whose program is missing
# is skipped with the reason, except in CI, where it fails.
set -uo pipefail

missing=()
for pair in chromium:chromium curl:curl git:git haproxy:haproxy node:nodejs npm:npm; do
  command -v "${pair%:*}" >/dev/null || missing+=("${pair#*:}")
done
if ((${#missing[@]})) && [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
  apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${missing[@]}" >/dev/null
fi
if [ ! -d .venv/tools ] && command -v micromamba >/dev/null; then
  micromamba create -y -q -p "$PWD/.venv/tools" -c conda-forge docker-compose
fi
if [ ! -d examples/node_modules ] && command -v npm >/dev/null; then
  npm install --prefix examples --silent --no-package-lock
fi
exit 0
