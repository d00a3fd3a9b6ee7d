# What every server has in common. The compose files beside this one extend it.
services:
  server:
    environment:
      VLLM_API_KEY: ${MERGE3D_API_KEY:?set MERGE3D_API_KEY to the key that clients must send}
      HF_TOKEN:
    volumes:
      - cache:/cache
      - scenes:/data
    shm_size: 8gb
    init: true
    restart: unless-stopped
    stop_grace_period: 150s # the server gives running streams 120 s
  gpu:
    extends: server
    build:
      context: ..
      args:
        VLLM_IMAGE: vllm/vllm-openai:${MERGE3D_VLLM_TAG:-v0.32.0}
    environment:
      VLLM_ENABLE_CUDA_COMPATIBILITY:
    command: ["${MERGE3D_MODEL:-zd11024/vgllm-qa-vggt-4b}"]

volumes:
  cache:
  scenes:
