"""Score rows: spark-submit jobs/predict.py --model FOLDER/model --data PATH --output PATH"""

import sys

from spark_hist_boost.cli.predict import main

# Databricks takes any SystemExit for a failure, even with the code 0.
if __name__ == "__main__" and (exit_code := main(sys.argv[1:])):
    sys.exit(exit_code)
