# The tests on the other releases of torch that oarlock supports, each with another Python.
#   make test-versions                                  the suite on each
#   make test-torch-2.12 PYTEST_ARGS='tests/tensor -x'  one release, and only these tests
#   make test-versions-slice                            what CI runs
# The environments come from conda-forge, through micromamba.

TORCHES := 2.11 2.12 2.14
PYTHON_FOR_2.11 := 3.12
PYTHON_FOR_2.12 := 3.11
PYTHON_FOR_2.14 := 3.13
MICROMAMBA ?= micromamba
PYTEST_ARGS ?=

# The slice runs on the first of each list that installs in time. 2.11 has no CPU build, and is several gigabytes.
SLICE_OLDEST ?= 2.11 2.12
SLICE_NEWEST ?= 2.14
SLICE := tests/test_versions.py tests/tensor/test_autograd.py tests/tensor/test_transforms.py \
	tests/tensor/test_escapes.py tests/comm/test_process_group.py::test_each_call_gives_what_gloo_gives \
	tests/cli/test_run.py::test_a_job_on_one_host
# Seconds after which a registry counts as unavailable.
SLICE_INSTALL_TIME ?= 120

CREATE = rm -rf $(@D) && $(MICROMAMBA) create --quiet --yes --override-channels --channel conda-forge \
	--prefix $(abspath $(@D)) pip
INSTALL = $(@D)/bin/python -m pip install --quiet --root-user-action=ignore

.PHONY: test-versions test-versions-slice
.PRECIOUS: .venv-torch-%/has-torch .venv-torch-%/has-pytest .venv-torch-%/has-extras

.venv-torch-%/has-torch:
	$(CREATE) python=$(PYTHON_FOR_$*) 'pytorch=$*.*=cpu*'
	touch $@

.venv-torch-2.11/has-torch:
	$(CREATE) python=$(PYTHON_FOR_2.11)
	$(INSTALL) --no-compile --no-cache-dir 'torch==2.11.*'
	touch $@

# Naming torch keeps pip from replacing it.
.venv-torch-%/has-pytest: pyproject.toml | .venv-torch-%/has-torch
	$(INSTALL) --no-compile 'torch==$*.*' pytest -e .
	touch $@

.venv-torch-%/has-extras: pyproject.toml | .venv-torch-%/has-torch
	$(INSTALL) 'torch==$*.*' -e '.[test]'
	touch $@

PYTEST = .venv-torch-$*/bin/python -m pytest -q -m 'not slow' -p no:cacheprovider

test-torch-%: .venv-torch-%/has-extras
	$(PYTEST) $(PYTEST_ARGS)

test-versions:
	$(MAKE) --no-print-directory --keep-going $(TORCHES:%=test-torch-%)

slice-torch-%: .venv-torch-%/has-pytest
	$(PYTEST) $(SLICE)

# Installs take turns, since they share a cache and the checkout's metadata. The tests run side by side.
test-versions-slice:
	@slices=; for choices in "$(SLICE_OLDEST)" "$(SLICE_NEWEST)"; do for torch in $$choices; do \
		if timeout $(SLICE_INSTALL_TIME) $(MAKE) --no-print-directory .venv-torch-$$torch/has-pytest; then \
			slices="$$slices slice-torch-$$torch"; break; \
		fi; \
		echo "Skipped: torch $$torch could not be installed, or not in $(SLICE_INSTALL_TIME) s."; \
		test -f .venv-torch-$$torch/has-torch || rm -rf .venv-torch-$$torch; \
	done; done; \
	test -z "$$slices" || $(MAKE) --no-print-directory --keep-going --jobs=2 --output-sync $$slices
