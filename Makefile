PYTHON ?= python3
BIN := .venv/bin
QUIETLY := --quiet --disable-pip-version-check
PIP := $(BIN)/python -m pip install $(QUIETLY)
# One thread each, because the test processes already fill the cores. With no GPU visible, Triton interprets.
PYTEST := CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile -m "not gpu and not rehearsal"
LOWER_BOUND_TESTS := tests/test_lower_bounds.py tests/report/test_plan_plot.py tests/tuning/test_journal.py \
	$(patsubst %,tests/cli/test_%.py,main job_options foreign_flags show) tests/sweeps/test_sweep.py \
	$(patsubst %,tests/readers/test_%.py,documents yaml_numbers nvml hub)

# The tests import a small part of the engines, in hundreds of processes. So pip compiles none of it, and Python keeps
# what it compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-oldest-triton test-oldest-engines test-lower-bounds test-gpu first-gpu rehearse rehearse-servers serve one-rank sglang-pools lint

# The cap and the time budget keep it under two minutes on two slow cores.
demo: .venv/core-installed
	$(BIN)/moe-autotune tune granite-3.0-1b-a400m --tune-max-num-tokens 2048 --time-budget 90s -o tuned/
	$(BIN)/python -W 'ignore:Failed to initialize NumPy' benchmarks/serve_from_cache.py tuned/

test: .venv/tests-installed
	$(PYTEST) $(ARGS)

# Triton's compiler and launcher change with each release, so our kernels are also tested on the oldest supported.
# Their arithmetic does not, so the interpreter runs only the drawn tactics again.
test-oldest-triton: .venv/tests-installed .venv/oldest-triton
	PYTHONPATH=$(CURDIR)/.venv/oldest-triton $(PYTEST) tests/kernels/triton -k "not on_awkward_routings"

# The layers, the tuners and the plugin, on the oldest release of each engine that they work on.
test-oldest-engines: .venv/tests-installed .venv/oldest-engines
	PYTHONPATH=$(CURDIR)/.venv/oldest-engines $(PYTEST) -m every_release \
		$(patsubst %,tests/engines/test_%.py,layers engine_runners plugin_layers) $(ARGS)

# The tests that reach each light package, on the lowest release of it that pyproject.toml allows.
# The newer releases behind them announce pytest plugins that these do not have.
test-lower-bounds: .venv/tests-installed .venv/lower-bounds
	TEST_LOWER_BOUNDS=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=$(CURDIR)/.venv/lower-bounds \
		$(PYTEST) -p xdist $(LOWER_BOUND_TESTS)

test-gpu: .venv/tests-installed
	$(BIN)/python -m pytest -q -m gpu $(ARGS)

# It installs nothing, so that it runs on a machine with no network.
first-gpu:
	$(PYTHON) -m benchmarks.first_gpu $(ARGS)

# The GPU path on two stand-in GPUs, on which no kernel runs. See docs/developers/architecture.md.
# LEAVE_OUT names a marker.
rehearse: .venv-rehearsal/installed
	REHEARSE_GPUS=2 OMP_NUM_THREADS=1 tests/rehearsal/rehearse python -m pytest -q -n 2 --dist loadfile \
		-m "(gpu or rehearsal)$(LEAVE_OUT:%= and not %)" --ignore tests/rehearsal/servers $(ARGS)

# Whole servers on the stand-in, on the packages that vLLM pins. VLLM=0.31.0 gives that release an environment.
SERVER_VENV := .venv-server$(VLLM:%=-%)
ON_SERVER_GPUS := REHEARSE_VENV=$(CURDIR)/$(SERVER_VENV) REHEARSE_GPUS=8 OMP_NUM_THREADS=1 tests/rehearsal/rehearse

rehearse-servers: $(SERVER_VENV)/installed
	$(ON_SERVER_GPUS) python -m pytest -q -n 2 --dist loadfile $(LEAVE_OUT:%=-m "not %") tests/rehearsal/servers $(ARGS)

serve: $(SERVER_VENV)/installed
	$(ON_SERVER_GPUS) python -m tests.rehearsal.serve $(ARGS)

one-rank: $(SERVER_VENV)/installed
	$(ON_SERVER_GPUS) python -m tests.rehearsal.one_rank $(ARGS)

sglang-pools: $(SERVER_VENV)/installed
	$(ON_SERVER_GPUS) python -m tests.engines.sglang.pools

lint: .venv/tests-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/core-installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) --upgrade pip
	$(PIP) torch==2.13.0
	$(PIP) --editable '.[torch]'
	touch $@

.venv/tests-installed: .venv/core-installed tests/requirements.txt tests/requirements-engines.txt
	$(PIP) --no-compile --editable '.[flashinfer,plot,hub,ray]' --requirement tests/requirements.txt
	$(PIP) --no-deps --no-compile --requirement tests/requirements-engines.txt
	touch $@

.venv/oldest-triton: | .venv/core-installed
	$(PIP) --no-deps --no-compile --target $@ triton==3.6.0

.venv/oldest-engines: tests/requirements-oldest-engines.txt | .venv/core-installed
	rm -rf $@
	$(PIP) --no-deps --no-compile --target $@ --requirement $<

# The oldest matplotlib was built for NumPy 1.
.venv/lower-bounds: pyproject.toml $(wildcard moe_autotune/core/requirements.py) | .venv/core-installed
	rm -rf $@
	$(PIP) --no-deps --no-compile --target $@ $$($(BIN)/python tests/lower_bounds.py) 'numpy<2'

REHEARSAL_PINS := pyproject.toml tests/requirements-engines.txt tests/rehearsal/requirements-common.txt
define install-for-rehearsal
test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
$(@D)/bin/python -m pip install $(QUIETLY) --no-deps --no-compile --editable . --requirement $<
endef

.venv-rehearsal/installed: tests/rehearsal/requirements.txt $(REHEARSAL_PINS)
	$(install-for-rehearsal)
	touch $@

$(SERVER_VENV)/installed: tests/rehearsal/requirements-server.txt $(REHEARSAL_PINS)
	$(install-for-rehearsal)
	$(VLLM:%=$(@D)/bin/python tests/rehearsal/vllm_release.py %)
	touch $@
