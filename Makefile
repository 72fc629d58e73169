# Each target sets up what it needs, in .venv. A stamp is written only after its install has
# succeeded, so the next call retries a failed one.

PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint requirements/constraints.txt
FRONT := .venv/share/jupyter/labextensions/dlnb/package.json
NODE := labextension/node_modules/.installed

# Installs compile no bytecode, since most modules are never imported. So Python must keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo lab front test test-quick test-colab lint format bench wheel
.DELETE_ON_ERROR:

demo: .venv/.demo
	@$(BIN)/python scripts/demo.py

lab: .venv/.lab $(FRONT)
	$(BIN)/jupyter lab notebooks $(ARGS)

front: $(FRONT)

# Three at a time, since many tests wait. Their threads sleep rather than spin.
# Then the tests that need the cores to themselves.
test: .venv/.tpu $(FRONT)
ifdef ARGS
	$(BIN)/python -m pytest $(ARGS)
else
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder -m "not alone"
	$(BIN)/python -m pytest -m alone
	$(MAKE) test-colab
	@test -e .venv/.tpu || echo "WARNING: libtpu could not be installed, so the TPU compiler's tests were skipped."
endif

# One thread each, since the two processes fill two cores and the models are tiny.
test-quick: .venv/.dev $(FRONT)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal --hypothesis-profile quick \
		-m "not slow and not alone" $(ARGS)

# The parts that meet the notebook's libraries and JAX, on Colab's versions of those. scripts/bounds.sh has all of Colab's.
test-colab: .venv/.colab $(FRONT)
	PYTHONPATH=$(CURDIR)/.venv/colab KERAS_BACKEND=jax $(BIN)/python -m pytest --numprocesses 2 --dist loadfile \
		tests/app/test_dperf_magic.py tests/app/test_ec2_form.py tests/tpu/checking/cases_check.py
	PYTHONPATH=$(CURDIR)/.venv/colab JUPYTER_PATH=$(CURDIR)/.venv/colab/share/jupyter $(BIN)/python -m pytest --numprocesses 2 \
		tests/browser/test_ec2.py tests/browser/test_dperf.py tests/browser/test_gpipe.py -k 'launch or hover or curve_grows'

lint: .venv/.dev $(NODE)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	cd labextension && npm run --silent typecheck && npm run --silent lint

format: .venv/.dev $(NODE)
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	cd labextension && npm run --silent format

bench: .venv/.tpu $(FRONT)
ifdef ARGS
	$(BIN)/python -m benchmarks.$(ARGS)
else
	$(BIN)/python -m benchmarks.pipeline
	$(BIN)/python -m benchmarks.bincount
	$(BIN)/python -m benchmarks.profiler
	$(BIN)/python -m benchmarks.advice
	$(BIN)/python -m benchmarks.tpu
	$(BIN)/python -m benchmarks.workers
	$(BIN)/python -m benchmarks.extension
endif

wheel: .venv/.dev
	$(BIN)/python -m build

.venv/.made:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "dlnb needs Python 3.11 or newer: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv .venv
	@touch $@

.venv/.demo: .venv/.made pyproject.toml requirements/constraints.txt requirements/demo.txt
	@echo "Installing into .venv. The first time takes a few minutes."
	$(INSTALL) --editable . --requirement requirements/demo.txt
	@touch $@

.venv/.lab: .venv/.demo requirements/lab.txt
	$(INSTALL) --editable '.[lab]' --requirement requirements/lab.txt
	@touch $@

# The tests need only timm's schedulers. It lies apart, since the rest of it needs torchvision.
.venv/.dev: .venv/.lab requirements/dev.txt
	$(INSTALL) --editable '.[lab]' --requirement requirements/dev.txt
	$(INSTALL) --no-deps --upgrade --target .venv/timm timm
	@touch $@

# These lie in front of .venv's own packages. The names after them are what they need beyond those.
.venv/.colab: .venv/.dev requirements/colab.txt
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --upgrade --target .venv/colab --constraint requirements/colab.txt \
		anywidget ipykernel ipython ipywidgets jax jaxlib 'jupyterlab_widgets<2' backcall decorator ipython_genutils nest-asyncio pickleshare
	@touch $@

# Not every package mirror carries libtpu, and all else can be tested without it.
.venv/.tpu: .venv/.dev
	$(INSTALL) --editable '.[tpu]' && touch $@ || true

$(NODE): labextension/package.json labextension/package-lock.json
	cd labextension && npm ci
	@touch $@

# The widget and the Lab extension. An editable install finds the extension through a link.
$(FRONT): $(NODE) $(wildcard labextension/src/* labextension/src/lab/* labextension/schema/*) | .venv/.made
	cd labextension && npm run --silent build
	mkdir -p $(dir $(@D))
	ln -sfn ../../../../labextension/dist $(@D)
