PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs benchmark matrix gpu

demo: .venv/installed-examples
	$(BIN)/python examples/demo.py

test: .venv/installed-dev
	$(BIN)/pytest -n auto --maxprocesses 4

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-dev
	$(BIN)/mkdocs build --strict

benchmark: .venv/installed-peers
	$(BIN)/python -m benchmarks.speed

# Every method and Trainer feature under every strategy, of which `make test` runs a few.
matrix: .venv/installed-dev
	LIGHTNING_ADV_MATRIX=1 $(BIN)/pytest tests/integration/distributed

gpu: .venv/installed-peers
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch finds no CUDA device.')"
	$(BIN)/pytest tests/gpu tests/rl_ext -k gpu
	$(BIN)/python -m benchmarks.speed --device cuda --backend compile
	$(BIN)/python -m benchmarks.speed --device cuda --backend compile --precision bf16-mixed
	$(BIN)/python -m benchmarks.cifar10
	$(BIN)/python -m benchmarks.scaling speed --accelerator cuda --peers torchattacks Foolbox ART adv-lib

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable ".[$*]"
	touch $@

# Without their dependencies: torchattacks pins an old requests, and adv-lib requires visdom, which no longer builds.
.venv/installed-peers: .venv/installed-dev
	$(BIN)/pip install foolbox adversarial-robustness-toolbox
	$(BIN)/pip install --no-deps torchattacks adv-lib pyautoattack
	touch $@
