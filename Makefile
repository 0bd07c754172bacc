# PYTHON: the interpreter that makes .venv. TORCH: a requirement to install first, such as torch==2.13.0.
PYTHON ?= python3
TORCH ?=
PORT ?= 8888
# Colab's own, where they can be had.
COLAB_PYTHON ?= $(shell for p in python3.13 $$HOME/.pyenv/versions/3.13*/bin/python $(PYTHON); do $$p -V >/dev/null 2>&1 && echo $$p && break; done)
COLAB_TORCH ?= torch==2.11.0
BIN := .venv/bin
WITH_QUARTO := $(if $(shell command -v quarto),,micromamba run -p $(CURDIR)/.venv-quarto)
# With restarts, a test that hangs would be tried nine times.
TWO_WORKERS := -n 2 --max-worker-restart 0

.PHONY: lab demo test test-full test-long test-colab lint export docs bench dist practice-models clean

lab: .venv/.lab
	@$(BIN)/python scripts/lab.py $(PORT)

demo: .venv/.base
	$(BIN)/diffusion-kit demo

test: lint
	OMP_NUM_THREADS=1 $(BIN)/python scripts/test_library.py
	$(BIN)/pytest -q $(TWO_WORKERS) -m "not slow"

# The tests that share .venv-colab are one group, so that they take turns.
test-full: .venv/.dev .venv/.lab .venv/.deepspeed .venv-colab/.made
	$(BIN)/pytest -q $(TWO_WORKERS) --dist loadgroup -m "slow and not long"

test-long: .venv/.dev .venv/.deepspeed
	$(BIN)/pytest -q -m long -o faulthandler_timeout=0

test-colab: .venv/.dev .venv-colab/.made
	$(BIN)/pytest -q -m colab

lint: .venv/.dev
	$(BIN)/python scripts/check_export.py
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

export: .venv/.dev
	$(BIN)/ruff format -q
	$(BIN)/nbdev-export
	$(BIN)/python scripts/settings_page.py > docs/settings.md
	$(BIN)/python scripts/translation_page.py > docs/coming-from.md

docs: .venv/.dev $(if $(WITH_QUARTO),.venv-quarto)
	$(WITH_QUARTO) $(BIN)/python scripts/build_site.py
	$(BIN)/python scripts/check_links.py _docs

bench: .venv/.dev
	$(BIN)/python benchmarks/bench.py $(ARGS)

dist: .venv/.dev
	rm -rf build dist
	$(BIN)/python -m build

practice-models: .venv/.dev
	$(BIN)/jupyter execute --timeout=-1 nbs/rebuild/practice_models.ipynb nbs/rebuild/untrained_models.ipynb

clean:
	rm -rf .venv .venv-colab .venv-quarto _proc _docs build dist *.egg-info

# A cloud image usually has a torch that matches its driver. If so, the environment is made to see it.
.venv/.made:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Python 3.11 or later is needed. Name one: make $(MAKECMDGOALS) PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv .venv
	@$(PYTHON) scripts/share_torch.py .venv
	$(if $(TORCH),$(BIN)/pip install -q "$(TORCH)")
	@touch $@

.venv/.base: .venv/.made settings.ini setup.py pyproject.toml
	$(BIN)/pip install -e .
	@touch $@

.venv/.lab .venv/.dev .venv/.deepspeed: .venv/.%: .venv/.made settings.ini setup.py pyproject.toml
	$(BIN)/pip install -e ".[$*]"
	@touch $@

.venv-quarto:
	@command -v micromamba >/dev/null || { echo "Install quarto (https://quarto.org), or micromamba to fetch it."; exit 1; }
	micromamba create -q -y -p $(CURDIR)/$@ -c conda-forge quarto

# JupyterLab stands in for Colab's page, and needs the older front end to draw Colab's ipywidgets.
.venv-colab/.made: tests/colab-constraints.txt
	$(COLAB_PYTHON) -m venv .venv-colab
	.venv-colab/bin/pip install "$(COLAB_TORCH)" || .venv-colab/bin/pip install "$(or $(TORCH),torch)"
	.venv-colab/bin/pip install -r $< nbclient pytest hypothesis jupyterlab "jupyterlab_widgets<2"
	@touch $@
