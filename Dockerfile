# VG-LLM on a GPU:     docker build -t merge3d .
# SmolVLM2 on a CPU:   docker build -t merge3d --build-arg VLLM_IMAGE=vllm/vllm-openai-cpu:v0.32.0 .
# Weights are downloaded at the first start, into the user's home: the volume at /cache.
# Named scenes are kept in the volume at /data.

ARG VLLM_IMAGE=vllm/vllm-openai:v0.32.0
FROM ${VLLM_IMAGE}
COPY . /src
RUN sh /src/docker/install.sh /src && useradd --uid 10001 --home-dir /cache --create-home merge3d \
    && install -d -o 10001 /data
USER 10001
ENV HOME=/cache HF_HOME=/cache/huggingface XDG_DATA_HOME=/data
WORKDIR /cache
EXPOSE 8000
HEALTHCHECK --start-period=60m --interval=15s --timeout=10s CMD ["python3", "/src/docker/health.py"]
ENTRYPOINT ["merge3d", "serve", "--host", "0.0.0.0"]
