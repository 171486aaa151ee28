# Every target does its own set-up on a fresh Debian 12 or 13. See docs/contributing.md.

PYTHON ?= python3
VENV ?= .venv
# Each worker runs a cluster of its own. Cluster tests wait much of the time, so it takes three to fill two cores.
WORKERS ?= 3
# The size of `make chaos`.
SEED ?= 1
PODS ?= 1000
FAULTS ?= 200
# What `make hardware-kit` builds for: x86_64 or aarch64.
PROCESSOR ?= $(shell uname -m)

BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest --numprocesses=$(WORKERS) --dist=loadgroup --no-loadscope-reorder
# As PROGRAM:PACKAGE or /FILE:PACKAGE, so that only what is missing gets installed.
CLUSTER_NEEDS := ip:iproute2 openssl:openssl mount:mount update-ca-certificates:ca-certificates
# Debian 13's buildah fails without netavark, and cuda.h includes headers of libc and gcc.
TEST_NEEDS := $(CLUSTER_NEEDS) git:git mmdebstrap:mmdebstrap buildah:buildah /usr/lib/podman/netavark:netavark \
  cpp:cpp gcc:gcc /usr/include/stdlib.h:libc6-dev
VM_NEEDS := qemu-system-x86_64:qemu-system-x86 mke2fs:e2fsprogs

.PHONY: help bench demo test lint test-unit test-cluster test-long test-manual test-vm chaos hardware-kit proto pins setup cluster-packages test-packages
.NOTPARALLEL:

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1:/p' Makefile | awk -F: '{printf "make %-13s %s\n", $$1, $$2}'

demo: cluster-packages $(VENV)/.installed ## Run GPU pods on a throw-away cluster with simulated GPUs
	$(BIN)/dra-gpu demo

test: setup lint ## Run every check but the long tests
	$(PYTEST) -m "not long"

lint: $(VENV)/.installed ## Check style, types, layers and generated code
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python proto/generate.py --check

test-unit: $(VENV)/.installed ## Run the tests that need neither root nor a network
	$(PYTEST) --dist=loadfile -m "not long" tests/unit

test-cluster: setup ## Run the tests on real Kubernetes
	$(PYTEST) -m "not long" tests/cluster

test-long: setup ## Run the slow tests that `make test` leaves out
	$(PYTEST) -m long --timeout=3600

test-manual: setup ## Run the commands of the manual's how-to pages, which are among the slow tests
	$(PYTEST) --timeout=3600 tests/cluster/manual

test-vm: setup ## Run GPU pods on an emulated node with cgroup v2 and systemd
	@.ci/install-packages $(VM_NEEDS)
	$(BIN)/python -m pytest tests/vm

chaos: setup ## Churn pods while breaking the node; takes SEED, PODS and FAULTS
	CHAOS_SEED=$(SEED) CHAOS_PODS=$(PODS) CHAOS_FAULTS=$(FAULTS) \
	  $(BIN)/python -m pytest --capture=no --timeout=0 tests/cluster/test_chaos.py

bench: cluster-packages $(VENV)/.installed ## Measure speed and memory, beside another driver if ARGS names one
	$(BIN)/python -m benchmarks.compare $(ARGS)

hardware-kit: $(VENV)/.installed ## Build dist/hardware-kit, which checks dra-gpu on an offline GPU machine
	$(BIN)/python -m tests.kit.build dist/hardware-kit $(PROCESSOR)

proto: $(VENV)/.installed ## Regenerate the gRPC code
	$(BIN)/python proto/generate.py

pins: $(BIN)/pip ## Move requirements*.txt to the newest versions that pyproject.toml allows
	$(BIN)/python .ci/pin.py requirements.txt .
	$(BIN)/python .ci/pin.py requirements-dev.txt --constraint=requirements.txt '.[dev]'

setup: test-packages $(VENV)/.installed ## Install all that the tests need

$(VENV)/.installed: pyproject.toml requirements.txt requirements-dev.txt | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -r requirements.txt -r requirements-dev.txt -e '.[dev]'
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || .ci/install-packages python3-venv:python3-venv ca-certificates:ca-certificates
	@$(PYTHON) -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || \
	  { echo "This needs Python 3.11 or later with its venv module (Debian: python3-venv). Name one with PYTHON=." >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

cluster-packages:
	@.ci/install-packages $(CLUSTER_NEEDS)

test-packages:
	@.ci/install-packages $(TEST_NEEDS)
