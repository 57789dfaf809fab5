PYTHON ?= python3
VENV := $(CURDIR)/.venv
BIN := $(VENV)/bin

# Spark starts its workers with PYSPARK_PYTHON, and spark-submit finds Spark through PATH.
export PATH := $(BIN):$(PATH)
export PYSPARK_PYTHON := $(BIN)/python
export SPARK_LOCAL_IP := 127.0.0.1
unexport SPARK_HOME

.PHONY: demo test test-slow lint bench accuracy scaling shap java clean

demo: java $(VENV)/.has-demo
	$(BIN)/python jobs/demo.py

test: java $(VENV)/.has-test
	$(BIN)/pytest -q -m "not slow"

test-slow: java $(VENV)/.has-test
	$(BIN)/pytest -q -m slow

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: java $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.speed $(ARGS)

accuracy: java $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.accuracy $(ARGS)

scaling: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.scaling $(ARGS)

shap: java $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.shap

java:
	@"$(if $(JAVA_HOME),$(JAVA_HOME)/bin/)java" -version >/dev/null 2>&1 || \
	{ echo "Spark needs Java 17 or 21: install it (apt install openjdk-17-jre-headless, or brew install openjdk@17)."; exit 1; }

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e ".[$*]"
	@touch $@

clean:
	rm -rf $(VENV) build
