"""Train a model: spark-submit jobs/train.py --data PATH --label COLUMN --output FOLDER"""

import sys

from spark_hist_boost.cli.train import main

# Databricks takes any SystemExit for a failure, even with the code 0.
if __name__ == "__main__" and (exit_code := main(sys.argv[1:])):
    sys.exit(exit_code)
