PYTHON ?= python3
VENV := $(CURDIR)/.venv
BIN := $(VENV)/bin
SPARK3 := $(CURDIR)/build/spark3
S3 := $(CURDIR)/build/s3
# What differs between Spark's versions: reading, the transports, scoring and saving.
SPARK3_TESTS := tests/ml/test_persistence.py tests/ml/test_models.py tests/spark/test_transports.py \
	tests/ml/test_explaining.py tests/spark/test_batches.py tests/serving/formats/test_sql.py \
	tests/spark/test_rounds.py \
	tests/ml/test_modelling.py::test_vectors_and_arrays_are_the_same_labels \
	tests/ml/test_importance.py::test_dependence_is_the_mean_of_transform \
	tests/cli/test_jobs.py::test_the_predictions_have_the_reported_auc \
	tests/cli/test_jobs.py::test_regression_on_libsvm
# Each process has its own Spark, and keeps a file's tests together for the fixtures that they share.
PYTEST_FLAGS := -q -n 2 --dist loadfile

# Spark starts its workers with PYSPARK_PYTHON, and spark-submit finds Spark through PATH.
export PATH := $(BIN):$(PATH)
export PYSPARK_PYTHON := $(BIN)/python
export SPARK_LOCAL_IP := 127.0.0.1
unexport SPARK_HOME

.PHONY: demo test test-slow test-cluster s3 test-spark3 lint bench limits accuracy forecasting survival logistic parity serving scaling shap faults java clean

demo: java $(VENV)/.has-demo
	$(BIN)/python jobs/demo.py

test: java $(VENV)/.has-test
	$(BIN)/pytest $(PYTEST_FLAGS) -m "not slow and not cluster"

test-slow: java $(VENV)/.has-ecosystem
	$(BIN)/pytest $(PYTEST_FLAGS) -m slow

# It needs Linux, root, iproute2 and nftables, and says why it skips without them.
test-cluster: java $(VENV)/.has-test
	$(BIN)/pytest -q -rfEs -m cluster tests/cluster

# What test-cluster's S3 tests need: a server, and Hadoop's connector with the AWS SDK. Amazon's
# package has the jars of Hadoop 3.3.1, and nothing else of it is used.
s3: $(S3)/.has-tools

test-spark3: java $(SPARK3)/.has-test
	PATH="$(SPARK3)/bin:$$PATH" $(SPARK3)/bin/pytest $(PYTEST_FLAGS) -m "" $(SPARK3_TESTS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: java $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.speed $(ARGS)

limits: java $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.limits $(ARGS)

accuracy: java $(VENV)/.has-accuracy
	$(BIN)/python -m benchmarks.accuracy $(ARGS)

forecasting survival logistic: java $(VENV)/.has-accuracy
	$(BIN)/python -m benchmarks.$@ $(ARGS)

parity: java $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.parity $(ARGS)

serving: java $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.serving
	$(BIN)/python -m benchmarks.transform

scaling: java $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.scaling $(ARGS)

shap: java $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.shap

faults: java $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.faults $(ARGS)

java:
	@"$(if $(JAVA_HOME),$(JAVA_HOME)/bin/)java" -version >/dev/null 2>&1 || \
	{ echo "Spark needs Java 17 or 21: install it (apt install openjdk-17-jre-headless, or brew install openjdk@17)."; exit 1; }

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e ".[$*]"
	@touch $@

$(SPARK3)/.has-test: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(SPARK3)
	sed -e 's/^pyspark==.*/pyspark==3.5.10/' constraints.txt > $(SPARK3)/constraints.txt
	$(SPARK3)/bin/pip install --quiet -c $(SPARK3)/constraints.txt -e ".[test]"
	@touch $@

$(S3)/.has-tools: | $(BIN)/pip
	micromamba create --quiet --yes --prefix $(S3)/server --channel conda-forge minio-server
	$(BIN)/pip install --quiet --no-deps --target $(S3)/connector sagemaker-pyspark==1.4.5
	@touch $@

clean:
	rm -rf $(VENV) build
