# Each target installs what it needs into a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint bench chaos

demo: $(VENV)-demo/installed
	$(VENV)-demo/bin/python examples/million.py $(ARGS)

# More processes than cores, as most of the time goes on waiting for servers.
# The tests start hundreds, which would each compile the source where Python writes no bytecode.
test: $(VENV)/has-test
	$(BIN)/python -m compileall -q asyncpool tests
	$(BIN)/python -m $(RUNNER) pytest --numprocesses 6 --dist worksteal $(ARGS)

lint: $(VENV)/has-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: $(VENV)/has-bench
	$(BIN)/python -m bench $(ARGS)

chaos: $(VENV)/has-test
	$(BIN)/python -m tests.chaos $(ARGS)

# As users install it, and so compiled. The others are editable, which is pure Python.
$(VENV)-demo/installed: pyproject.toml setup.py $(shell find asyncpool -name '*.py')
	test -x $(VENV)-demo/bin/pip || $(PYTHON) -m venv $(VENV)-demo
	$(VENV)-demo/bin/pip install --quiet . psutil
	touch $@

$(VENV)/has-%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
