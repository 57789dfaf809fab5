"""Train a model: spark-submit jobs/train.py --data PATH --label COLUMN --output FOLDER"""

import sys

from spark_hist_boost.cli.train import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
