# SmolVLM2 on the CPU.
name: merge3d
services:
  server:
    extends: {file: base.yaml, service: server}
    image: merge3d-cpu:v0.32.0
    pull_policy: never # it is built here
    build:
      context: ..
      args:
        VLLM_IMAGE: vllm/vllm-openai-cpu:v0.32.0
    command: ["${MERGE3D_MODEL:-HuggingFaceTB/SmolVLM2-500M-Video-Instruct}"]
    ports: ["${MERGE3D_PORT:-8000}:8000"]

volumes:
  cache:
  scenes:
