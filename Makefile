# make demo                 train the digits model at "auto" and O0 to O3
# make test                 lint, build strictly, run tests/L0 and tests/L1
# make test TORCH=2.11.0    run tests/L0 on the installed wheel, under another torch
# make test-long            run them with many more cases
# make bench [DEVICE=cuda]  run the benchmarks
# make test-gpu             run the GPU tests with the Python on PATH and no network

PYTHON ?= python3
DEVICE ?= cpu
GPU_SECONDS ?= 570
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
BUILD_INPUTS := setup.py pyproject.toml $(shell find csrc -type f)

# Python compiles what is imported, once. The tests start many processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test suite test-long lint bench test-gpu
.DELETE_ON_ERROR:

demo: $(VENV)/.demo
	$(BIN)/python examples/digits.py --opt-level auto O0 O1 O2 O3

lint: $(VENV)/.strict
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-long: $(VENV)/.strict
	AMP_LONG_TESTS=1 $(BIN)/pytest --numprocesses auto tests/L1 tests/L0

# DeepSpeed builds its CPU Adam with the ninja on PATH.
bench: $(VENV)/.strict $(VENV)/.frameworks
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m benchmarks --device $(DEVICE)

$(VENV)/.base: constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) 'setuptools>=77' wheel 'pybind11>=2.13' ninja
	touch $@

# The demo does not wait for nvcc on a machine with no GPU.
$(VENV)/.demo: $(VENV)/.base $(BUILD_INPUTS)
	nvidia-smi -L >/dev/null 2>&1 || export AMP_BUILD_CUDA=0; \
	$(INSTALL) --no-build-isolation --editable . scikit-learn
	touch $@

# torch and every extra. They are apart from the build, so that the two can run side by side.
$(VENV)/.packages: $(VENV)/.base pyproject.toml
	$(BIN)/python tests/requirements.py > $(VENV)/requirements.txt
	$(INSTALL) --requirement $(VENV)/requirements.txt
	touch $@

# The frameworks that amp.compat is tested against. Megatron's own dependencies need a GPU.
$(VENV)/.frameworks: $(VENV)/.base | $(VENV)/.packages
	$(INSTALL) psutil py-cpuinfo packaging
	DS_ACCELERATOR=cpu $(INSTALL) --no-build-isolation deepspeed==0.20.3
	$(INSTALL) --no-deps megatron-core==0.16.1
	touch $@

$(VENV)/.built: $(VENV)/.base $(BUILD_INPUTS)
	AMP_STRICT_BUILD=1 $(INSTALL) --no-build-isolation --no-deps --editable .
	touch $@

$(VENV)/.strict: $(VENV)/.packages $(VENV)/.built
	touch $@ $(VENV)/.demo

ifndef TORCH

test: lint suite

suite: $(VENV)/.strict $(VENV)/.frameworks
	$(BIN)/pytest --numprocesses auto --dist worksteal tests/L1 tests/L0

else

OTHER := .venv-torch-$(TORCH)

# The tests run from a copy, where the source tree cannot be imported in place of the wheel.
test: build/wheel/.built $(OTHER)/.installed
	rm -rf $(OTHER)/run && mkdir $(OTHER)/run
	cp -R pyproject.toml README.md $(wildcard tests examples benchmarks docs) $(OTHER)/run
	cd $(OTHER)/run && ../bin/python -m pytest --numprocesses auto --dist worksteal tests/L0

$(OTHER)/.installed: build/wheel/.built
	test -x $(OTHER)/bin/pip || $(PYTHON) -m venv $(OTHER)
	echo 'torch==$(TORCH)' > $(OTHER)/constraints.txt
	$(OTHER)/bin/pip uninstall --quiet --yes amp-torch
	$(OTHER)/bin/pip install --quiet --constraint $(OTHER)/constraints.txt \
		"$$(echo build/wheel/*.whl)[test]"
	touch $@

endif

# One wheel serves every torch. setuptools would pack whatever an older build left in build/lib.
build/wheel/.built: $(BUILD_INPUTS) $(shell find amp -name '*.py') | $(VENV)/.base
	rm -rf build/wheel build/lib*
	AMP_STRICT_BUILD=1 $(BIN)/pip wheel --quiet --no-deps --no-build-isolation -w build/wheel .
	touch $@

test-gpu:
	$(PYTHON) tests/gpu.py $(GPU_SECONDS)
