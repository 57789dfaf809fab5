"""Score rows: spark-submit jobs/predict.py --model FOLDER/model --data PATH --output PATH"""

import sys

from spark_hist_boost.cli.predict import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
