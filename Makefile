# Every target sets up what it needs: a virtual environment, pinned dependencies and the native build.
PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find csrc -type f) $(wildcard tests/fuzz/*.cpp tests/fuzz/*.h)

.PHONY: build test demo docs lint format bench fuzz clean

build: .venv/dev.stamp
	$(BIN)/python setup.py --quiet build_ext --inplace

# Threads that spin while they wait would take the cores from the other worker. Many tests start an
# interpreter, which must not compile the package anew where PYTHONDONTWRITEBYTECODE is set.
test: build
	$(BIN)/python -m compileall -q torch_tensor0 catalogue
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses 2 --dist worksteal $(PYTEST_FLAGS)

demo: build
	PYTHONPATH=. $(BIN)/python tutorials/quickstart.py

docs: .venv/dev.stamp
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: .venv/dev.stamp
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(NATIVE)

bench: build .venv/bench.stamp
	$(BIN)/python -m benchmarks

fuzz: build
	PYTHONPATH=.:tests $(BIN)/python -m fuzz.seeds build/fuzz/corpus
	$(MAKE) --file tests/fuzz/Makefile

clean:
	rm -rf build torch_tensor0/*.so

.venv/dev.stamp: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --requirement $<
	touch $@

.venv/bench.stamp: benchmarks/requirements.txt .venv/dev.stamp
	$(BIN)/python -m pip install --quiet --requirement $<
	touch $@
