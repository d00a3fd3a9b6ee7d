# VG-LLM on one GPU.
name: merge3d
services:
  server:
    extends: {file: base.yaml, service: gpu}
    image: merge3d-gpu:${MERGE3D_VLLM_TAG:-v0.32.0}
    pull_policy: never # it is built here
    ports: ["${MERGE3D_PORT:-8000}:8000"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

volumes:
  cache:
  scenes:
