.DEFAULT_GOAL := demo

PYTHON ?= python3
BIN := .venv/bin
TORCH := torch==2.13.0
# The tests start hundreds of processes, and without bytecode each would compile oarlock and its test again.
export PYTHONDONTWRITEBYTECODE :=

.PHONY: demo docs test test-tensors test-others test-gloo test-standin test-gpu bench-gpu test-released lint test-slow conformance bench test-torchrec test-paddle paddle-environments

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each set of extras, so that the demo does not install the test tools.
.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet $(TORCH) -e ".[$*]"
	touch $@

demo: .venv/installed-examples
	$(BIN)/oarlock run -n 2 examples/train_lm.py --tp 2

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The reference imports every public name, so it needs the libraries that they extend.
docs: .venv/installed-test
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

# Side by side, since many tests have one process, or spend their time waiting.
test: .venv/installed-test
	$(MAKE) --no-print-directory --jobs=2 --output-sync lint docs test-released
	$(MAKE) --no-print-directory --jobs=2 --output-sync test-others test-tensors test-gloo test-standin

# These compare with the CPU, whatever the machine has.
test-tensors test-others test-gloo test-released test-slow: export CUDA_VISIBLE_DEVICES :=

TENSOR_TESTS := tests/conformance tests/parallel tests/tensor
test-tensors: .venv/installed-test
	$(BIN)/pytest -q -m 'not slow' -p no:cacheprovider $(TENSOR_TESTS)

test-others: .venv/installed-test
	$(BIN)/pytest -q -m 'not slow' $(TENSOR_TESTS:%=--ignore %)

# Without the largest runs of what no transport affects: the operator suite, plans, pipelines, and other libraries' models.
NOT_ON_GLOO := conformance hf lightning test_docs.py checkpoint/test_adapters.py checkpoint/test_pretrained.py \
	parallel/planner parallel/auto parallel/pipeline parallel/plans parallel/test_transformers.py \
	parallel/experts/test_families.py parallel/experts/test_models.py parallel/zero/test_models.py cli \
	checkpoint/test_meta_init.py tensor/test_compile.py tensor/test_templates.py test_docstrings.py test_train_lm.py
test-gloo: .venv/installed-test
	OARLOCK_TRANSPORT=gloo $(BIN)/pytest -q -m 'ranks and not slow' -p no:cacheprovider $(NOT_ON_GLOO:%=--ignore tests/%)

# The tests of GPUs, on a stand-in that a CPU build of torch takes for them.
STANDIN := build/standin.so
TORCH_FOLDER = $(shell $(BIN)/python -c 'import torch; print(torch.__path__[0])')
$(STANDIN): tests/gpu/standin/device.cpp | .venv/installed-test
	mkdir -p $(@D)
	$(CXX) -std=c++20 -shared -fPIC $< -o $@ $(foreach T,$(TORCH_FOLDER),-isystem $T/include -L$T/lib -Wl,-rpath,$T/lib) -lc10 -ltorch_cpu

STANDIN_TESTS ?= not slow
test-standin: .venv/installed-test
	if $(BIN)/python -c 'import torch; exit(torch.backends.cuda.is_built())'; then \
		$(MAKE) --no-print-directory $(STANDIN) && STANDIN_LIBRARY=$(abspath $(STANDIN)) \
		PYTHONPATH=$(abspath tests/gpu/standin) $(BIN)/pytest -q -p no:cacheprovider tests/gpu -m '$(STANDIN_TESTS)'; \
	else echo "Skipped: the stand-in needs a CPU build of torch. With a GPU, run make test-gpu."; fi

# These two install nothing: they take the torch, transformers and pytest that $(PYTHON) has.
ENTRY_POINTS := build/metadata/oarlock.dist-info/entry_points.txt
IN_PLACE = PYTHONPATH=$(abspath src):$(abspath build/metadata):$$PYTHONPATH $(PYTHON)
$(ENTRY_POINTS):
	mkdir -p $(@D)
	printf 'Name: oarlock\nVersion: 0\n' > $(@D)/METADATA
	printf '[torch.backends]\noarlock = oarlock.comm.registration:register\n' > $@

test-gpu: $(ENTRY_POINTS)
	REQUIRE_GPU=1 HF_HUB_OFFLINE=1 $(IN_PLACE) -m pytest -q tests/gpu

bench-gpu: $(ENTRY_POINTS)
	$(IN_PLACE) benchmarks/gpu.py

# Released names still take their arguments, and released files still open.
RELEASED ?= ../shared/released/check.py
test-released: .venv/installed-test
	$(if $(wildcard $(RELEASED)),$(BIN)/oarlock run -n 2 $(RELEASED),@echo "Skipped: $(RELEASED) is absent.")

test-slow: .venv/installed-test
	$(BIN)/pytest -q -m slow
	env -u CUDA_VISIBLE_DEVICES $(MAKE) --no-print-directory test-standin STANDIN_TESTS=slow

conformance: .venv/installed-test
	$(BIN)/python -m tests.conformance

BENCHMARKS ?= dispatch training lengths decoding fingerprints planning planning_clusters zero pipeline context experts collectives collectives_hosts backend \
	static_step compiled rpc_calls rpc_hosts sparse_tables sparse_disk sparse_servers sparse_saving serving click_logs \
	paddle_models convert_speed checkpoints pretrained trainer

.venv-paconvert/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet paconvert==3.3.1
	touch $@

bench: .venv/installed-bench .venv-paconvert/installed
	$(BIN)/pip install --quiet --no-deps fbgemm-gpu-cpu==1.8.0
	set -e; for name in $(BENCHMARKS); do echo "== $$name"; $(BIN)/python benchmarks/$$name.py; done

-include versions.mk

# Without their dependencies, among which is the GPU build of FBGEMM.
build/torchrec: | .venv/installed-test
	$(BIN)/pip install --quiet --no-deps --target $@ torchrec==1.9.2 fbgemm-gpu-cpu==1.8.0 tensordict pyre-extensions \
		typing-inspect iopath portalocker pyvers

test-torchrec: build/torchrec
	PYTHONPATH=$(abspath $<) $(BIN)/pytest -q tests/sparse/serving/test_torchrec.py

PADDLES := 2.6.2 3.3.1
PADDLE_REFERENCES ?= build/paddle-references
PADDLE_CASES := $(wildcard tests/paddle/real/*_cases.py) tests/paddle/real/record.py

# Paddle 2 was built against NumPy 1, and its fleet needs protobuf 6 or older.
.venv-paddle-%/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet setuptools paddlepaddle==$* $(if $(filter 2.%,$*),"numpy<2" "protobuf<7")
	touch $@

paddle-environments: $(PADDLES:%=.venv-paddle-%/installed)

$(PADDLE_REFERENCES)/%/recorded: $(PADDLE_CASES) | paddle-environments
	rm -rf $(@D)
	.venv-paddle-$*/bin/python tests/paddle/real/record.py $(@D)
	touch $@

test-paddle: .venv/installed-test $(PADDLES:%=$(PADDLE_REFERENCES)/%/recorded)
	PADDLE_REFERENCES=$(PADDLE_REFERENCES) $(BIN)/pytest -q tests/paddle/real/compare.py tests/paddle/real/compare_servers.py tests/convert/real_paddle.py
