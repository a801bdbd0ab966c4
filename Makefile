# Each target sets up what it needs, in virtual environments inside the checkout.
PYTHON ?= python3
URL ?= http://localhost:8000
BIN := .venv/bin
AICONFIGURATOR := aiconfigurator==0.12.0

.PHONY: study run test lint test-vllm timing-defaults

study: .venv/installed
	$(BIN)/loadgen study rtx4090-mtp --simulate $(ARGS)

run: .venv/installed
	$(BIN)/loadgen run --url $(URL) $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

test-vllm: .venv-vllm/installed
	.venv-vllm/bin/pytest -m vllm $(ARGS)

# Rebuilds loadgen/sim/timing's kernels.json and fitted.json, and checks the cycles in thread_blocks.py.
timing-defaults: .venv/installed
	@if $(MAKE) --no-print-directory .venv-aic/installed; then .venv-aic/bin/python benchmarks/timing/kernel_curves.py; \
	else echo "kernels.json stays as it is. Its tables are in NVIDIA's $(AICONFIGURATOR), which could not be installed."; fi
	$(BIN)/python -m benchmarks.timing.attention_fit
	$(BIN)/python -m benchmarks.timing.fit_defaults $(ARGS)

.venv-aic/installed:
	$(PYTHON) -m venv .venv-aic
	.venv-aic/bin/pip install --quiet $(AICONFIGURATOR)
	@touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ .venv/installed

$(BIN)/uv: | $(BIN)/python
	$(BIN)/pip install --quiet uv

.venv-vllm/serve: | $(BIN)/uv
	rm -rf .venv-vllm
	PATH="$(CURDIR)/$(BIN):$$PATH" bash benchmarks/rig/cpu_vllm.sh .venv-vllm

.venv-vllm/versions.txt: .venv-vllm/serve | $(BIN)/uv
	$(BIN)/uv pip freeze --quiet --python .venv-vllm > $@

# Beside vLLM, where most users put loadgen. It fails if that would change the version of any of vLLM's packages.
.venv-vllm/installed: pyproject.toml .venv-vllm/versions.txt | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python .venv-vllm --constraints .venv-vllm/versions.txt --editable '.[dev]'
	@touch $@
