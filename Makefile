# `make` alone builds the environment in .venv/. Every other target does so first if needed.
ENV := $(CURDIR)/.venv
# `make CONDA=` forces the venv and pip route.
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool) 2>/dev/null)))
PYTHON ?= python3
# For `make bench`, as in: make bench ARGS="-p source ~/photos -p workers 2,4"
ARGS ?=

export PATH := $(ENV)/bin:$(PATH)
BIN := "$(ENV)/bin"
READY := .venv/.ready
# compare.ipynb shows the two newest runs, so it goes before the others add theirs.
NOTEBOOKS := $(patsubst %,notebooks/%.ipynb,compare bench storage chunking diagnose explore compression sampling)

.PHONY: setup bench lab test test-all durations test-gpu test-browser test-install lint notebooks clean

setup: $(READY)

# FFCV links to the libraries of the environment that builds it, so a wheel that pip cached may not fit.
$(READY): export PIP_NO_CACHE_DIR := 1
$(READY): environment.yml pyproject.toml
ifneq ($(CONDA),)
	@echo "Building .venv with $(notdir $(CONDA)). The first time takes a few minutes and 5 GB."
	@export CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true; \
	if [ -d .venv/conda-meta ]; then verb=update; else verb=create; rm -rf .venv; fi; \
	"$(CONDA)" env $$verb --quiet --prefix "$(ENV)" --file environment.yml
	$(BIN)/python -m pip install --quiet --no-deps --no-build-isolation --editable .
else
	$(PYTHON) -m venv "$(ENV)"
	$(BIN)/python -m pip install --quiet --editable ".[jupyter,dev]"
	$(BIN)/python -m pip install --quiet --editable ".[dali]" || echo "DALI is not installed, and will show as skipped."
	$(BIN)/python -m pip install --quiet --editable ".[ffcv]" 2>.venv/ffcv.log \
		|| echo "FFCV does not build here (see .venv/ffcv.log), and will show as skipped."
endif
	$(BIN)/python -c "from benchlib.native.kernels.library import compiled_fill; compiled_fill()"
	touch $@

bench: $(READY)
	@mkdir -p results/local
	@BENCHLIB_PRINT=1 $(BIN)/python -m benchlib.cli.run_papermill notebooks/bench.ipynb results/local/bench.ipynb \
		--no-progress-bar --log-level ERROR --stdout-file - $(ARGS)
	@echo "Notebook: results/local/bench.ipynb"

lab: $(READY)
	$(BIN)/jupyter lab --allow-root --notebook-dir . notebooks/bench.ipynb

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Tests run side by side, so a thread that spins while it waits takes time from another.
test test-all durations: export OMP_WAIT_POLICY := passive
# The tests start dozens of interpreters, which must not each compile the package.
test test-all durations: export PYTHONDONTWRITEBYTECODE :=
test-all: MORE := --all
test-all: .venv/.ray
durations: MORE := --record-durations
test test-all durations: lint
	$(BIN)/pytest --nbval --nbval-current-env --numprocesses auto --maxprocesses 4 --dist loadgroup \
		--max-worker-restart 0 $(MORE) tests $(NOTEBOOKS)

# Only one slow test needs Ray, which is large.
.venv/.ray: $(READY)
	$(BIN)/python -m pip install --quiet "ray[data]>=2.40,<3" "pillow>=11,<13"
	touch $@

# For a machine with a GPU, whose own $(PYTHON) it uses. docs/development.md lists the few libraries needed.
test-gpu:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'PyTorch finds no CUDA GPU'"
	$(PYTHON) -m pytest --confcutdir tests/gpu tests/gpu
	$(PYTHON) -m benchmarks.prefetch

# Clicks through the notebooks in JupyterLab. It needs chromium on the PATH, and leaves screenshots in build/.
test-browser: $(READY)
	$(BIN)/python -m pip install --quiet "playwright>=1.48,<2"
	$(BIN)/pytest tests/slow/browser.py

# Installs from a wheel and from a git URL of the last commit, with pip alone, and runs the main job.
test-install: $(READY)
	$(BIN)/pytest tests/slow/install.py

# Renews the outputs that are committed with the notebooks. Run it on a quiet machine.
notebooks: $(READY)
	$(BIN)/jupyter nbconvert --to notebook --execute --inplace \
		--ExecutePreprocessor.record_timing=False --ExecutePreprocessor.store_widget_state=False $(NOTEBOOKS)
	$(BIN)/jupyter nbconvert --to notebook --coalesce-streams --inplace $(NOTEBOOKS)

clean:
	rm -rf .venv
