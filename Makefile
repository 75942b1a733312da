# Each target installs what it needs into .venv. Pass flags with ARGS, as in `make test ARGS="-k chat"`.
PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= The capital of France is

VENV := .venv
BIN := $(VENV)/bin
STAMPS := $(VENV)/stamps
PIP_INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PYTEST_ON_CORES := $(BIN)/python -m pytest --numprocesses=logical --maxprocesses=4 --dist=loadfile
CXX_FILES = $(shell find csrc tests -name '*.h' -o -name '*.cpp')
# The folders are listed too, so that deleting a file also leads to a build.
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find csrc)

export PATH := $(abspath $(BIN)):$(PATH)
export PROMPT

.PHONY: run build test test-cuda test-page test-slow test-cross test-sanitizers test-toolchains test-package lint format stubs bench compare benchmarks
.NOTPARALLEL:

run: build
	$(BIN)/sennit generate $(MODEL) "$$PROMPT" --max-tokens 64 --temperature 0 $(ARGS)

build: $(STAMPS)/sennit

test: build $(STAMPS)/group-test
	$(PYTEST_ON_CORES) $(ARGS)

test-slow: build $(STAMPS)/group-test $(STAMPS)/group-clients $(STAMPS)/group-jobs $(STAMPS)/group-converter
	$(BIN)/python -m pytest -m slow $(ARGS)

# On a GPU if there is one, and otherwise in the interpreter of Triton.
test-cuda: build $(STAMPS)/group-cuda
	$(PYTEST_ON_CORES) --dist=load tests/cuda $(ARGS)

# These three need the Debian packages that .ci/run installs.
test-page: build $(STAMPS)/group-page
	$(BIN)/python -m pytest tests/page $(ARGS)

test-cross: build $(STAMPS)/group-test
	printf '%s\n' aarch64 s390x | xargs --max-procs=2 -I{} tests/native/cross.sh {} $(ARGS)

test-sanitizers: build $(STAMPS)/group-test
	tests/native/sanitize.sh address $(ARGS)
	tests/native/sanitize.sh thread $(ARGS)

# Needs clang, and micromamba for an old binutils.
test-toolchains: build $(STAMPS)/group-test
	tests/native/toolchain.sh clang $(ARGS)
	tests/native/toolchain.sh binutils $(ARGS)

# Installs and deploys the package as a stranger would, outside the checkout. Needs qemu-user, ccache and systemd.
test-package: build $(STAMPS)/group-test $(STAMPS)/group-converter $(STAMPS)/group-package
	export SENNIT_INSTALLS=$$(mktemp -d) && trap 'rm -rf "$$SENNIT_INSTALLS"' EXIT && \
		tests/packaging/install.sh "$$SENNIT_INSTALLS" && $(BIN)/python -m pytest tests/packaging/installed.py tests/packaging/deployed.py $(ARGS)

lint: build $(STAMPS)/group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: $(STAMPS)/group-lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

stubs: build $(STAMPS)/group-lint
	$(BIN)/python -m nanobind.stubgen --quiet --module sennit._native --output-file src/sennit/_native.pyi
	$(BIN)/ruff check --fix-only --quiet src/sennit/_native.pyi
	$(BIN)/ruff format --quiet src/sennit/_native.pyi

bench: build
	$(BIN)/sennit bench $(MODEL) $(ARGS)

compare: build $(STAMPS)/group-compare
	$(BIN)/python -m benchmarks.compare $(ARGS)

benchmarks: build $(STAMPS)/group-compare $(STAMPS)/group-trainers
	$(BIN)/python -m benchmarks.page $(ARGS)

$(STAMPS)/venv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "error: $(PYTHON) is not Python 3.11 or later; name one, as in: make PYTHON=python3.12" >&2; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) 'pip>=25.1'
	@mkdir -p $(STAMPS) && touch $@

# A dependency group of pyproject.toml. pip reads those from version 25.1.
$(STAMPS)/group-%: pyproject.toml $(STAMPS)/venv
	$(PIP_INSTALL) --group $*
	@touch $@

$(STAMPS)/sennit: $(STAMPS)/group-build $(BUILD_INPUTS)
	$(PIP_INSTALL) --no-build-isolation --editable .
	@touch $@
