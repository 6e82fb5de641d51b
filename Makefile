PYTHON ?= python$(shell cat .python-version)
CORPUS ?= ic-corpus
BIN := .venv/bin
BENCHMARK := PYTHONPATH="$(CURDIR)/benchmarks/training" $(BIN)/python
PACKAGES := import sysconfig; print(sysconfig.get_path("purelib"))

.PHONY: install demo test lint programs bench scale

install: .venv/installed

.venv/installed: pyproject.toml .python-version
	@command -v $(PYTHON) || { echo "$(PYTHON) is not installed. To use another: make PYTHON=PATH"; false; }
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile --editable '.[all,dev]'
	@# On every core, where pip uses one. Some packages ship files that do not compile.
	$(BIN)/python -W ignore -m compileall -j 0 -qq -x '/(tests|rllib)/' .venv/lib fededauth */fededauth_* || true
	touch $@

programs:
	sh scripts/install-program mosquitto
	sh scripts/install-program chromium

# The demo can do without Mosquitto: it then uses a slower embedded broker.
demo: install
	-sh scripts/install-program mosquitto
	$(BIN)/fededauth demo

# Two files at a time, with one thread each, and with glibc keeping its memory as in an agent.
test: install programs
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 \
	MALLOC_MMAP_THRESHOLD_=67108864 MALLOC_TRIM_THRESHOLD_=536870912 \
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# Flower pins older libraries, so it has an environment of its own, which borrows torch from ours.
.venv-flower/installed: .venv/installed
	$(PYTHON) -m venv --clear .venv-flower
	.venv-flower/bin/pip install 'flwr[simulation]'
	$(BIN)/python -c '$(PACKAGES)' > "$$(.venv-flower/bin/python -c '$(PACKAGES)')/ours.pth"
	touch $@

bench: .venv-flower/installed
	sh scripts/install-program mosquitto
	$(BENCHMARK) benchmarks/systems/versus.py $(CORPUS) $(OPTIONS)

scale: install
	sh scripts/install-program mosquitto
	$(BENCHMARK) benchmarks/systems/scale.py
	$(BENCHMARK) benchmarks/systems/commands.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32 -p fededauth_protocol -p fededauth_broker
	$(BIN)/lint-imports
