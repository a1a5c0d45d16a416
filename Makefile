PYTHON ?= python3
PORT ?= 8080
SEED ?= 1
BIN := .venv/bin
DEMO := hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english

export ORT_DISABLE_TELEMETRY := 1
export MLFLOW_DISABLE_TELEMETRY := true

.PHONY: install compiled run test test-all test-slow test-gpu chaos bench lint

install: .venv/.installed

.venv/.installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[cpu,openvino,tabular,mlflow,triton,torchserve,grpc,remote,tracing,dev]'
	touch $@

.venv/.runtimes: .venv/.installed
	$(BIN)/pip install --constraint constraints.txt --editable '.[tensorflow,tensorflow-lite,ray]'
	touch $@

run: install
	$(BIN)/modelbay serve $(DEMO) --port $(PORT)

# The tests start a thousand processes, and workers write no bytecode themselves.
compiled: install
	$(BIN)/python -m compileall -q modelbay serving backends storage settings

# Other packages' pytest plugins take seconds to import, in each process, and only slow tests use one.
test: compiled
	$(BIN)/pytest --disable-plugin-autoload -p xdist -p timeout --numprocesses 2 --dist loadfile -m "not slow"

test-all: test test-slow

test-slow: .venv/.runtimes compiled
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m slow

test-gpu: install
	$(BIN)/pytest -m gpu

chaos: .venv/.runtimes
	CHAOS=full SEED=$(SEED) $(BIN)/pytest --capture=no --quiet tests/chaos tests/cluster tests/serving/evaluation
	$(BIN)/python benchmarks/resilience.py

bench: install
	$(if $(ARGS),,$(BIN)/python benchmarks/isolation.py)
	$(BIN)/python -m benchmarks.peers $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
