PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
READY := .venv/ready

.PHONY: demo test lint docs bench

demo: $(READY)
	$(BIN)/sunfed emulate demo

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/python docs/make_settings.py > docs/settings.md

bench: $(READY)
	$(BIN)/python benchmarks/page.py $(ONLY)

# An editable install copies profiles/ and systemd/, so it follows them too.
$(READY): pyproject.toml $(wildcard profiles/* systemd/*)
	test -d $(BIN) || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[dev]"
	touch $@
