PYTHON ?= python3
VENV ?= .venv
# Further requirements for the tests' environment, such as "jax==0.10.0".
WITH ?=
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet

.PHONY: demo test lint docs release-check bench gpu-check

demo: $(VENV)/.installed
	$(BIN)/jaxrig demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.installed-docs
	$(BIN)/python docs/settings_table.py
	$(BIN)/mkdocs build --strict

release-check: $(VENV)/.installed-docs
	$(BIN)/pytest tests/release

bench: $(VENV)/.installed-dev
	$(INSTALL) joblib parajax
	set -e; for name in map_speed costs start_up nan_speed fit_speed sample_speed cluster_speed; do \
		$(BIN)/python tests/benchmarks/$$name.py; \
	done

gpu-check:
	$(PYTHON) tests/gpu_check.py

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable . $(WITH)
	touch $@

# Lowering Triton for CUDA needs the plugin, but none of the gigabytes that it depends on.
$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) --editable ".[dev,triton]" $(WITH)
	if [ -d $(VENV)/lib/python*/site-packages/jax_triton ]; then \
		$(INSTALL) --no-deps "jax-cuda13-plugin==$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)')"; \
	fi
	touch $@

$(VENV)/.installed-docs: $(VENV)/.installed-dev
	$(INSTALL) --editable ".[docs]"
	touch $@
