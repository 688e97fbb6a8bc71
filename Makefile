# make demo and make test do their own set-up. Override any of these: make demo ACCELERATOR=cpu
VENV ?= .venv
EXTRAS ?=
# Left empty, these two are chosen for the machine. ACCELERATOR is cuda13, cuda12, rocm or cpu.
PYTHON ?=
ACCELERATOR ?=

.PHONY: install demo test lint

install:
	@$(or $(PYTHON),python3) scripts/install.py --venv='$(VENV)' --python='$(PYTHON)' \
		--accelerator='$(ACCELERATOR)' --extras='$(EXTRAS)'

demo: install
	$(VENV)/bin/resnet-jax train --config demo

test: install
	$(VENV)/bin/python -m pytest --numprocesses=2 --dist=loadfile

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	PYTHONPATH='$(firstword $(wildcard $(VENV)/pytorch/lib/*/site-packages))' $(VENV)/bin/mypy
	$(VENV)/bin/lint-imports
	PATH='$(VENV)/bin':"$$PATH" shellcheck --external-sources slurm/* .ci/run tests/slurm/slurm-sandbox
