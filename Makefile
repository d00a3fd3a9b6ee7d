PYTHON ?= python3
EXTRA ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda || echo cpu)
BIN := .venv/bin
READY := .venv/ready-$(EXTRA)
OVERRIDE := $(if $(filter cpu,$(EXTRA)),--override cpu-overrides.txt)

.PHONY: install demo test test-fast lint gpu-check

install: $(READY)

demo: $(READY)
	$(BIN)/python -m examples.demo $(ARGS)

test: lint
	bash tests/install-tools.sh
	bash tests/run.sh $(ARGS)

test-fast: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 -m "not slow and not server and not heavy" $(ARGS)

# With no .venv, a Python that has PyTorch and no vLLM does the library's part, and installs nothing.
BARE := $(shell test ! -d .venv && $(PYTHON) -c 'from importlib.util import find_spec as has; \
  exit(not (has("torchvision") and has("transformers") and not has("vllm")))' && echo yes)
gpu-check: $(if $(BARE),,$(READY))
	$(if $(BARE),$(PYTHON),$(BIN)/python) -m benchmarks.gpu_check $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(READY): pyproject.toml cpu-overrides.txt
	test -x $(BIN)/uv || { $(PYTHON) -m venv .venv && $(BIN)/pip install --quiet uv; }
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode $(OVERRIDE) -e '.[$(EXTRA),dev]'
	touch $@
