"""What every estimator's fit has in common."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from pyspark.sql import DataFrame

from spark_hist_boost.cluster.failures import short_errors
from spark_hist_boost.cluster.placement import Placement
from spark_hist_boost.ml.checks import CUSTOM
from spark_hist_boost.ml.one_vs_rest import check_one_vs_rest
from spark_hist_boost.ml.params import ExecutionParams
from spark_hist_boost.ml.persistence import Saveable
from spark_hist_boost.ml.stage_params import KeywordParams

check_one_vs_rest()


class Trainer(KeywordParams, ExecutionParams, Saveable):
    @contextmanager
    def _placed(self, rows: DataFrame) -> Iterator[Placement]:
        with short_errors(rows), closing(Placement(rows, self._wishes())) as placement:
            yield placement

    def _adopt(self, model: Any) -> Any:
        self._copyValues(model._resetUid(self.uid))
        return model._set(**{param.name: CUSTOM for param in self._functions()})
