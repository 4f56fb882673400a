# Apple's python3 is too old, and the newest may be too new.
FITS := -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' 2>/dev/null
PYTHON ?= $(shell for name in python3 python3.13 python3.12 python3.11; do $$name $(FITS) && echo $$name && break; done)
VENV ?= .venv
PINS ?= -c constraints.txt
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check $(PINS)

# The ends of the ranges in pyproject.toml.
PYTHON_oldest ?= python3.11
PYTHON_newest ?= python3.13
TORCH_oldest := torch==2.10.0
TORCH_newest := torch==2.16.*

.PHONY: setup run test test-long test-gpu gpu-wheels check-gpu test-versions test-oldest test-newest bench docs lint

setup: $(VENV)/.installed

# Training needs less than the tests and the extras do.
$(VENV)/.runnable: pyproject.toml constraints.txt
	@$(or $(PYTHON),false) $(FITS) || { echo "error: stagewise needs Python 3.11 to 3.13. Install one, or name it: make PYTHON=PATH" >&2; exit 1; }
	$(BIN)/python $(FITS) || $(PYTHON) -m venv --clear $(VENV)
	$(PIP) -e . 2>&1
	touch $@

$(VENV)/.installed: $(VENV)/.runnable
	@echo "Installing the extras and the tools for testing."
	$(PIP) --quiet -e ".[dev,hf,tensorboard,wandb,mlflow]" 2>&1
	touch $@

run: $(VENV)/.runnable
	$(BIN)/python train.py $(ARGS)

# Each test host starts its own Python, and should find the source compiled. Long tests often wait, so more run at once.
test test-long: setup
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m pytest --dist worksteal $(if $(filter test,$@),-n 3 -m "not long",-n 4 -m long) $(ARGS)

test-gpu: setup
	$(BIN)/python -m pytest -m gpu $(ARGS)

# What a machine with torch, transformers, peft and the usual scientific packages lacks, or has too old.
GPU_PYTHON_VERSION ?= 3.12
PURE_WHEELS := hydra-core==1.3.* omegaconf==2.3.* antlr4-python3-runtime==4.9.* filelock pooch platformdirs pycparser transformers==5.27.* huggingface-hub==2.* httpx2 httpcore2 truststore click idna h11
BINARY_WHEELS := cryptography cffi chardet hf-xet

gpu-wheels:
	rm -rf wheels
	$(PYTHON) -m pip wheel --quiet --no-deps -w wheels $(PURE_WHEELS:%='%')
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: -d wheels --python-version $(GPU_PYTHON_VERSION) \
		$(foreach glibc,2_17 2_28,--platform manylinux_$(glibc)_x86_64) $(BINARY_WHEELS)
	du -sh wheels

check-gpu:
	benchmarks/check_gpu.sh $(PYTHON) wheels

test-versions: test-oldest test-newest

test-oldest test-newest: test-%:
	$(MAKE) test VENV=.venv-$* PYTHON=$(PYTHON_$*) PINS="'$(TORCH_$*)'"

bench: setup
	$(BIN)/python benchmarks/throughput.py $(ARGS)

docs: setup
	$(BIN)/python tests/support/config_reference.py > docs/config.md

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
