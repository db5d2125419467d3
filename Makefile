# The Python that makes .venv. If it has a ROCm or CUDA torch, .venv uses that one.
PYTHON ?= python3
IN_VENV := .venv/bin/python -m
PYTEST := $(IN_VENV) pytest -n auto --dist loadfile
# The supported Tritons besides the installed one, and the tests that depend on the version.
OTHER_TRITONS := 3.6 3.7 3.8
TRITON_TESTS := tests/backends tests/checks tests/dry tests/emulator tests/examine tests/frontends tests/isa tests/kernels tests/measure tests/notebooks tests/predict
# The Tritons that the stored timings were measured with. Only they can tell whether a kernel is still the timed code.
TIMED_TRITONS := 3.6

.PHONY: book test test-all test-card lint setup

book: setup
	$(IN_VENV) rooflab book

test: lint
	$(PYTEST) -m "not wide"
ifeq ($(shell uname),Linux)
	$(MAKE) $(addprefix test-triton-,$(TIMED_TRITONS)) TRITON_TESTS=tests/kernels/test_stored_results.py
endif

test-all: lint
	$(PYTEST)
	$(MAKE) $(addprefix test-triton-,$(OTHER_TRITONS))

test-triton-%: setup
	test -d .venv/triton-$* || $(IN_VENV) pip install --quiet --no-deps --target .venv/triton-$* 'triton==$*.*'
	PYTHONPATH=$(CURDIR)/.venv/triton-$* $(PYTEST) -m "not wide" $(TRITON_TESTS)

# On an AMD GPU: the emulator's instruction tests, on the card and emulated. It fails on any difference, or with no card.
test-card: setup
	$(IN_VENV) pytest -m gpu tests/emulator

lint: setup
	$(IN_VENV) ruff check .
	$(IN_VENV) ruff format --check .
	$(IN_VENV) mypy

setup:
	@$(PYTHON) scripts/bootstrap.py
