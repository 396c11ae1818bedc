# Needs Python 3.11 or newer and a C compiler. All else, MPI included, goes into .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
# Without cached bytecode, each of the tests' many processes would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE
CODE := src kernels solvers harness analysis benchmarks
SOURCES := pyproject.toml meson.build $(shell find $(CODE) -type f -not -name '*.pyc' -not -path '*.campaign/*')
# The version names the commit, so a new commit needs a new install.
SOURCES += $(wildcard $(shell git rev-parse --git-path logs/HEAD 2>/dev/null))

.PHONY: demo install test test-slow test-crowded test-fits lint docs

demo: install
	$(BIN)/solvemeter run --solver ime --size 4000 --grid 1x2 --tolerance 1 --fault 0@0.5 -o demo.h5 --force

install: $(VENV)/installed

# More workers than cores, since many tests wait for processes to start.
SIDE_BY_SIDE := --ignore tests/cluster --numprocesses 3 --dist worksteal

test: install
	$(BIN)/pytest -m 'not (alone or crowded or slow or fits)' $(SIDE_BY_SIDE)
	$(BIN)/pytest -m 'alone and not slow'

test-slow: install
	$(BIN)/pytest -m 'slow and not (alone or crowded)' $(SIDE_BY_SIDE)
	$(BIN)/pytest -m 'slow and alone'

test-crowded: install
	$(BIN)/pytest -m crowded

test-fits: install
	$(BIN)/pytest -m fits tests/analysis --numprocesses 2 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/cython-lint $(shell find kernels solvers harness -name '*.pyx' -o -name '*.pxd')
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# The site goes to build/site. A broken link is an error.
docs: install
	$(BIN)/python docs/tools/reference.py
	$(BIN)/mkdocs build

# Not editable: such an install rebuilds on import, and several ranks doing so at once corrupt it.
$(VENV)/installed: $(SOURCES)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile '.[openmpi,analysis,test,lint,docs]'
	touch $@
