PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup run test test-long bench lint

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --disable-pip-version-check -c constraints.txt -e ".[dev,hf]" 2>&1
	touch $@

run: setup
	$(BIN)/python train.py $(ARGS)

# Each test host starts its own Python, and should find the source compiled.
test test-long: setup
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m pytest -n 3 --dist worksteal -m "$(if $(filter test,$@),not long,long)" $(ARGS)

bench: setup
	$(BIN)/python benchmarks/throughput.py $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
