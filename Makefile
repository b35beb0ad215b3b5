# `make run` answers a prompt, and `make test` runs the tests. Each first sets up all that it needs.

PROMPT ?= What is the capital of France, and what is it known for?
# ON or OFF. AUTO builds the CUDA back end where there is an NVIDIA GPU.
CUDA ?= AUTO
# For the build of the C++ tests.
CMAKE_OPTIONS ?=

export PROMPT
BIN := .venv/bin
PACKAGES := g++ cmake ninja-build ccache python3-dev python3-venv libfmt-dev libhwy-dev nlohmann-json3-dev
NATIVE := $(shell find CMakeLists.txt cmake include src python/CMakeLists.txt python/binding)
INSTALLED := .venv/installed-with-cuda-$(CUDA)

.PHONY: run install test test-cpp test-python clean

run: install
	@$(BIN)/tercel generate --max-tokens 128 --prompt "$$PROMPT"

install: $(INSTALLED)

test: test-cpp test-python

test-cpp:
	@scripts/install-packages $(PACKAGES) libgtest-dev libgmock-dev
	cmake -S . -B build/test -G Ninja -DTERCEL_TESTS=ON -DTERCEL_CUDA=$(CUDA) $(CMAKE_OPTIONS)
	cmake --build build/test
	ctest --test-dir build/test --parallel $$(nproc) --verbose

test-python: install
	$(BIN)/pip install --quiet pytest safetensors openai playwright
	$(BIN)/pytest

clean:
	rm -rf build .venv

.venv/created:
	@scripts/install-packages $(PACKAGES)
	python3 -m venv .venv
	$(BIN)/pip install --quiet scikit-build-core nanobind
	@touch $@

$(INSTALLED): .venv/created pyproject.toml $(NATIVE)
	@echo "Building Tercel. The first time, this takes two or three minutes." >&2
	TERCEL_CUDA=$(CUDA) $(BIN)/pip install --quiet --no-build-isolation --config-settings=build-dir=build/python --editable .
	@rm -f .venv/installed-*
	@touch $@
