# Each target sets up all that it needs in .venv. The machine needs Python 3.11 or later, make and gcc.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: test lint demo soak packaging versions clean

# The tests start hundreds of processes, which may not be allowed to write bytecode themselves.
test: .venv/test.installed
	$(BIN)/python -m compileall -q tvm_ops schedules
	$(BIN)/pytest -n auto --dist loadfile $(PYTEST_FLAGS)

# mypy and import-linter go by folders, so they read a copy that is laid out as the wheel is.
lint: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lint/tvm_ops && mkdir -p build/lint
	cp -a tvm_ops pyproject.toml .importlinter build/lint
	cp -a schedules autotune_logs build/lint/tvm_ops
	cd build/lint && ../../$(BIN)/mypy && ../../$(BIN)/lint-imports .importlinter pyproject.toml

demo: .venv/demo.installed
	$(BIN)/python examples/denoise_mri.py

soak: .venv/test.installed
	cd tests && ../$(BIN)/python -m long.soak $(SOAK_FLAGS)

packaging: .venv/test.installed
	.ci/packaging

# Not part of CI. It needs micromamba, and some 6 GB in build/.
versions:
	.ci/versions $(VERSIONS)

clean:
	rm -rf build dist

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@
