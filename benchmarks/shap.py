"""TreeSHAP beside LightGBM's on the exported model, on one thread each and without Spark."""

import time

import lightgbm
import numpy as np

from benchmarks import workloads
from benchmarks.contenders import LightGBM
from benchmarks.in_process import InProcess
from benchmarks.report import describe_machine, print_table
from benchmarks.settings import BEST_FIRST
from benchmarks.workloads import training_batches
from spark_hist_boost.collective.local import LocalTransport
from spark_hist_boost.collective.loop import train
from spark_hist_boost.data.features import Features
from spark_hist_boost.data.matrix import DenseMatrix
from spark_hist_boost.trees.model.formats.lightgbm import to_lightgbm
from spark_hist_boost.trees.model.formats.portable import Portable
from spark_hist_boost.trees.model.predictor import Predictor
from spark_hist_boost.trees.model.shap import Explainer
from spark_hist_boost.trees.train.settings import TreeSettings

TRAINING_SCALE = 0.1
ROWS = 10_000


def main() -> None:
    data = InProcess(training_batches(TRAINING_SCALE, "dense"))
    learner = data.learner(TreeSettings())
    blocks = data.rows.flat_map(learner.to_blocks)
    train(learner, learner.strategy, lambda _: LocalTransport(blocks), data.stats.row_checksum)
    ensemble = learner.ensemble()
    x = LightGBM("dense", BEST_FIRST).load(workloads.held_out_folder())[0][:ROWS].astype(float)
    text = to_lightgbm(Portable(ensemble, "binary", x.shape[1], [], []))
    booster, predictor = lightgbm.Booster(model_str=text), Predictor.of(ensemble)
    Explainer.of(ensemble, predictor).contributions(Features(DenseMatrix(x[:1])))  # compiles

    start = time.monotonic()
    ours = Explainer.of(ensemble, predictor).contributions(Features(DenseMatrix(x)))[:, 0]
    middle = time.monotonic()
    theirs = np.asarray(booster.predict(x, pred_contrib=True, num_threads=1))
    seconds = middle - start, time.monotonic() - middle

    difference = np.abs(ours - theirs[:, [*predictor.slots, -1]]).max()
    row = [
        ROWS,
        *(f"{s:.2f}" for s in seconds),
        f"{seconds[1] / seconds[0]:.1f}x",
        f"{difference:.0e}",
    ]
    print(describe_machine())
    print_table(["rows", "ours, s", "LightGBM, s", "ratio", "greatest difference"], [row])


if __name__ == "__main__":
    main()
