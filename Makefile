PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test stress gpu-check

demo: .venv/demo-installed
	@printf '\n== Your own PyTorch code, with one decorator\n\n'
	@$(BIN)/python examples/one_decorator.py
	@printf '\n== A model that you have, with patch, beside checkpointing\n\n'
	$(BIN)/nonlin bench --model mobilenet_v2 --batch 8 --steps 3
	@printf '\n== The built-ins: in a small network, and then alone\n\n'
	@$(BIN)/python examples/train_digits.py
	$(BIN)/nonlin bench

test: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n 2 --dist worksteal

stress: .venv/dev-installed
	NONLIN_STRESS=1 $(BIN)/pytest -n 2 --dist worksteal tests/stress tests/backends/gpu

# With the Python that is there already: a lent machine may have no network.
gpu-check:
	$(PYTHON) scripts/gpu_check.py

.venv/%-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[$*]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv
