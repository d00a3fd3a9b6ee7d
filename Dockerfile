# docker build -t merge3d .                  VG-LLM on a GPU
# docker build -t merge3d --target cpu .     SmolVLM2 on a CPU
# Weights are downloaded at the first start, into the volume at /cache.

FROM vllm/vllm-openai-cpu:v0.32.0 AS cpu
COPY . /src
RUN sh /src/docker/install.sh /src && sh /src/docker/user.sh
USER 10001
ENV HOME=/cache HF_HOME=/cache/huggingface
WORKDIR /cache
EXPOSE 8000
HEALTHCHECK --start-period=60m --interval=15s --timeout=10s CMD ["python3", "/src/docker/health.py"]
ENTRYPOINT ["merge3d", "serve", "--host", "0.0.0.0"]

FROM vllm/vllm-openai:v0.32.0 AS gpu
COPY . /src
RUN sh /src/docker/install.sh /src && sh /src/docker/user.sh
USER 10001
ENV HOME=/cache HF_HOME=/cache/huggingface
WORKDIR /cache
EXPOSE 8000
HEALTHCHECK --start-period=60m --interval=15s --timeout=10s CMD ["python3", "/src/docker/health.py"]
ENTRYPOINT ["merge3d", "serve", "--host", "0.0.0.0"]
