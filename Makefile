BIN := .venv/bin
export PYTHON

C_SOURCES := setup.py $(shell find formats kernels integrations repack/verification -name '*.[ch]')

.PHONY: demo test test-upstream test-setup lint always
.NOTPARALLEL:
MAKEFLAGS += --no-print-directory

demo: .venv/demo
	@tools/opencl-driver
	mkdir -p build/demo
	$(BIN)/repack convert samples/granite-sample.gguf -o build/demo --force
	cd build/demo && ../../$(BIN)/repack verify

test: test-setup
	$(BIN)/python -m pytest -q -n auto --dist worksteal $(TESTS)

# In one process, since the tests share builds, each of which takes every core.
test-upstream: test-setup
	@tools/system-packages --if-allowed g++-aarch64-linux-gnu ocl-icd-opencl-dev || true
	REPACK_TEST_UPSTREAM=1 $(BIN)/python -m pytest -v -rsfE -m upstream $(TESTS)

# Only .venv is indispensable. A test that lacks anything else is skipped, or fails if CI is set.
# The packages come first, since the C extension is built with .venv and needs the compiler.
test-setup:
	@tools/test-packages --if-allowed || true
	@$(MAKE) --silent .venv/dev
	@tools/opencl-driver --if-allowed || true
	@tools/llama-cpp --if-allowed || true
	@tools/llama-loader --if-allowed || true

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	tools/lint-c-and-shell

.venv/demo: pyproject.toml $(C_SOURCES) .venv/compiler
	tools/make-environment pocl
	touch $@

.venv/dev: pyproject.toml $(C_SOURCES) .venv/compiler
	tools/make-environment pocl,vulkan,examples,dev
	touch $@ .venv/demo

# This file changes only when the answer does, so a compiler that arrives later gets the C extension built.
.venv/compiler: always
	@mkdir -p .venv
	@answer=$$(tools/can-build-extension); [ "$$answer" = "$$(cat $@ 2>/dev/null)" ] || echo "$$answer" >$@
