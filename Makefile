PYTHON ?= python3
VENV ?= .venv
# Further requirements for the tests' environment, such as "jax==0.10.0".
WITH ?=
# What to give pytest, such as "tests/parallel --as-gpu".
TESTS ?=
TRITON_VENV ?= .venv-triton
BIN := $(VENV)/bin
PYTEST := pytest --numprocesses auto --maxprocesses 8 --dist worksteal
INSTALL := $(BIN)/python -m pip install --quiet

.PHONY: demo test quick test-triton lint docs outputs release-check scheduler-check kill-check \
	calibration bench gpu-check

demo: $(VENV)/.installed
	$(BIN)/jaxrig demo

test: $(VENV)/.installed-dev
	$(BIN)/$(PYTEST) -m "not triton" $(TESTS)

quick: $(VENV)/.installed-dev
	$(BIN)/$(PYTEST) -m "not (slow or triton)"

test-triton: $(TRITON_VENV)/.installed
	REQUIRE_TRITON=1 $(TRITON_VENV)/bin/$(PYTEST) -m triton

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.installed-docs
	$(BIN)/python docs/write_settings.py
	$(BIN)/mkdocs build --strict

outputs: $(VENV)/.installed-docs
	$(BIN)/python docs/write_outputs.py

release-check: $(VENV)/.installed-docs
	$(BIN)/pytest tests/release

# As root. The daemons listen on every interface, so they get a network that has only loopback.
# Its second address lets SLURM's look-ups find a configured interface.
scheduler-check: $(VENV)/.installed-dev
	unshare --net --pid --fork --mount-proc sh -c 'ip link set lo up && \
		ip address add 127.0.0.2 dev lo && $(BIN)/pytest tests/schedulers'

kill-check: $(VENV)/.installed-dev
	$(BIN)/python tests/kill_check.py

calibration: $(VENV)/.installed-dev
	$(BIN)/python tests/calibration/study.py

bench: $(VENV)/.installed-dev
	$(INSTALL) joblib nutpie parajax pymc
	set -e; for name in map_speed costs start_up nan_speed analysis_speed fit_speed model_speed \
		sample_speed sample_efficiency cluster_speed; do \
		$(BIN)/python tests/benchmarks/$$name.py; \
	done

gpu-check:
	$(PYTHON) tests/gpu_check.py

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable . $(WITH)
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) --editable ".[dev,triton]" $(WITH)
	touch $@

$(VENV)/.installed-docs: $(VENV)/.installed-dev
	$(INSTALL) --editable ".[docs]"
	touch $@

# Lowering Triton for CUDA needs the plugin, but none of the gigabytes that it depends on. It must
# match jaxlib, and can come out later, so here the newest plugin decides the version of JAX.
$(TRITON_VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(TRITON_VENV)
	$(TRITON_VENV)/bin/python -m pip install --quiet --upgrade --no-deps jax-cuda13-plugin
	version=$$($(TRITON_VENV)/bin/python -c \
		'from importlib.metadata import version; print(version("jax-cuda13-plugin"))') && \
	$(TRITON_VENV)/bin/python -m pip install --quiet --editable ".[dev,triton]" "jaxlib==$$version"
	touch $@
