PYTHON ?= python3
BIN = .venv/bin

.PHONY: demo test benchmark

demo: .venv/ready
	$(BIN)/copima demo

test: .venv/ready
	$(BIN)/pytest -q -n 4 --dist loadfile

benchmark: .venv/ready
	$(BIN)/pip install --quiet --editable ".[benchmark]"
	$(BIN)/python benchmarks/compare.py

.venv/ready: requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14) and "copima needs Python 3.14 or later: make PYTHON=python3.14")'
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --requirement requirements.txt
	touch $@
