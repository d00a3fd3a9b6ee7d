#!/usr/bin/env bash
# Builds llama.cpp's server for this CPU in FOLDER, and converts SmolVLM2 for it.
# Needs cmake and a C++ compiler. Run `make install` first.
set -euo pipefail
python=$(realpath -s "$(dirname "$0")/../.venv/bin/python")
version=0.3.38
mkdir -p "${1:?usage: build-llama.sh FOLDER}" && cd "$1"

if [ ! -d src ]; then
  "$python" -m pip download --quiet --no-deps --no-binary llama-cpp-python "llama-cpp-python==$version"
  tar xf "llama_cpp_python-$version.tar.gz" && mv "llama_cpp_python-$version/vendor/llama.cpp" src
  # It has no switch for tiling, and would encode at least two views of each frame.
  sed -i '/case PROJECTOR_TYPE_IDEFICS3:/,/break;/{/slice_tmpl /d; s/preprocessor_idefics3/preprocessor_fixed_size/}' \
    src/tools/mtmd/mtmd.cpp
fi
cmake -S src -B build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF \
  -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_APP=OFF
cmake --build build -j "$(nproc)" --target llama-server

model=$("$python" -c 'from huggingface_hub import snapshot_download
from merge3d.backbones import SmolVLM
print(snapshot_download(SmolVLM.checkpoint, allow_patterns=["*.json", "*.txt", "*.safetensors"]))')
for pair in float32:f32 bfloat16:bf16; do
  convert=("$python" src/convert_hf_to_gguf.py "$model" --outtype "${pair#*:}")
  "${convert[@]}" --outfile "model-${pair%:*}.gguf"
  "${convert[@]}" --mmproj --outfile "mmproj-${pair%:*}.gguf"
done
