PYTHON ?= python3
CONSTRAINTS ?= constraints.txt
BIN := .venv/bin
READY := .venv/.ready
# Tests also wait, so three workers fill two cores. Under PYTHONDONTWRITEBYTECODE, each command would compile src.
PYTEST := $(BIN)/python -m compileall -q src && $(BIN)/pytest -q -n 3 --dist worksteal
# Another index has its own versions of what torch needs, so there only these two are held.
TORCH := $(if $(CONSTRAINTS),$(shell grep -E '^torch(vision)?==' $(CONSTRAINTS)),'torch<2.17' torchvision)

.PHONY: help setup constraints train test test-all test-slurm test-s3 test-gpu chaos bench runs docs lint format

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-12s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

setup: $(READY) ## Build .venv; TORCH_INDEX=URL names another build of torch, such as the CPU's

$(READY): pyproject.toml $(CONSTRAINTS)
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info < (3, 14) or sys.exit("samestep needs Python 3.11 to 3.13. Name one: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv .venv
	$(if $(TORCH_INDEX),$(BIN)/pip install --quiet --index-url '$(TORCH_INDEX)' $(TORCH))
	$(BIN)/pip install --quiet $(addprefix --constraint ,$(CONSTRAINTS)) --editable '.[dev]'
	@touch $@

constraints: ## Record the versions in .venv as the tested ones; CUDA's follow from torch's
	echo '# The tested versions, which `make setup` installs. `make constraints` writes this file.' > constraints.txt
	$(BIN)/pip freeze --exclude-editable | grep -viE '^(nvidia|cuda|triton)' | sed 's/+.*//' >> constraints.txt

train: $(READY) ## Run the quick start; add overrides with ARGS="seed=1"
	$(BIN)/python src/train.py $(ARGS)

test: $(READY) ## Run the tests
	$(PYTEST) -m 'not slow and not slurm and not s3' $(ARGS)

test-all: $(READY) ## Run the long tests too
	$(PYTEST) -m 'not slurm and not s3' $(ARGS)

test-slurm: $(READY) ## Test against a real SLURM on loopback (needs root, slurm-wlm and munge)
	$(BIN)/pytest -q -m slurm $(ARGS)

test-s3: $(READY) ## Test against a real S3 server on loopback (needs SeaweedFS's `weed`, or micromamba to fetch it)
	@command -v weed >/dev/null || test -x .venv/seaweedfs/bin/weed \
		|| micromamba create --quiet --yes --prefix .venv/seaweedfs --channel conda-forge seaweedfs
	export PATH="$(CURDIR)/.venv/seaweedfs/bin:$$PATH" && $(PYTEST) -m s3 $(ARGS)

test-gpu: $(READY) ## Test on this machine's GPUs, and print a table to paste into a report
	$(BIN)/python tests/devices/report.py $(ARGS)

chaos: $(READY) ## Harm real runs over 300 times, and compare their weights
	$(PYTEST) -rP -m 'slow and not s3' tests -k chaos

bench: $(READY) ## Measure against the usual recipes; writes outputs/bench.json
	$(BIN)/python scripts/bench/run.py $(ARGS)

runs: $(READY) ## List the runs in outputs/; ARGS="RUN RUN" compares two, ARGS=--help has more
	@$(BIN)/python -m samestep.runs.listing $(ARGS)

docs: $(READY) ## Write docs/reference.md from the code, and build the manual in site/; a broken link fails
	$(BIN)/python scripts/docs/reference.py
	$(BIN)/mkdocs build --strict

lint: $(READY) ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY) ## Format the code and apply safe fixes
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
