PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
OLDEST := tensorflow==2.18.0 keras==3.8.0 tensorboard==2.18.0
# With `make test TORCH=`, the tests that need these are skipped.
TORCH ?= torch==2.13.0 lightning transformers peft accelerate torchao bitsandbytes
# Many tests wait for a browser or a process, so three keep two cores busy.
WORKERS ?= 3
BUNDLE_SOURCES := $(shell find frontend/src -type f) frontend/package-lock.json hatch_build.py

.PHONY: demo test test-long test-ranges test-oldest lint bench proto

# TensorFlow logs pages as it starts, and announces oneDNN at any log level unless that is off.
demo: export TF_CPP_MIN_LOG_LEVEL ?= 3
demo: export TF_ENABLE_ONEDNN_OPTS ?= 0
demo: $(VENV)/.demo
	$(BIN)/python demo/digits.py --logdir runs/digits
	$(BIN)/tensorboard --logdir runs/digits

test: $(VENV)/.test
	$(BIN)/python -m tests.browser.fetch
	$(BIN)/python -m compileall -q tb_layerstats
	$(BIN)/python -m pytest -n $(WORKERS) --dist loadfile --no-loadscope-reorder $(ARGS)

test-long:
	$(MAKE) test ARGS='-m long $(ARGS)'

test-ranges:
	$(MAKE) test WORKERS=0 ARGS='-m ranges $(ARGS)'

test-oldest:
	$(MAKE) test VENV=.venv-oldest PINS="$(OLDEST)"

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	cd frontend && export PATH="$(BIN):$$PATH" && \
		npm ci --no-audit --no-fund && npm run lint && npm run typecheck && npm test

bench: $(VENV)/.test
	$(BIN)/python -m benchmarks $(ARGS)

proto:
	$(PYTHON) -m venv .venv-proto
	.venv-proto/bin/pip install -q grpcio-tools==1.49.1 "setuptools<80"
	.venv-proto/bin/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. \
		tb_layerstats/storage/record.proto

# One marker for each extra. Installing also bundles the dashboard.
.PRECIOUS: $(VENV)/.%
$(VENV)/.%: pyproject.toml $(BUNDLE_SOURCES) | $(BIN)/pip
	@echo "Installing into $(VENV). The first time, this takes a few minutes."
	$(BIN)/pip install --quiet -e ".[$*]" $(PINS) $(if $(filter test,$*),$(TORCH))
	@touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
