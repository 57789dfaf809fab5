"""The workers' part in L-BFGS: the log loss of a whole shard, and its gradient."""

import numpy as np

from spark_hist_boost.linear.problem import Examples, LinearAlgorithm, add_gradients, add_products
from spark_hist_boost.losses.classification import LogisticLoss, SoftmaxLoss
from spark_hist_boost.ps.client import Client

_CHUNK_CELLS = 1 << 16  # This many float64 values stay in the CPU's cache.


class GradientStep(LinearAlgorithm):
    """The workers' step: fetch the weights of a whole shard, and push the gradient of its loss."""

    shuffles = False

    def step(self, batch: Examples, servers: Client) -> float:
        weights = servers.fetch(weights=batch.keys)
        gradient = np.zeros(weights.shape)
        size = max(_CHUNK_CELLS // (batch.dense.shape[1] + self.problem.outputs + 8), 64)
        chunks = (batch.slice(start, start + size) for start in range(0, batch.num_rows, size))
        loss = sum(self._accumulate(chunk, weights, gradient) for chunk in chunks)
        servers.push("weights", batch.keys, gradient)
        return loss

    def _accumulate(self, rows: Examples, weights: np.ndarray, gradient: np.ndarray) -> float:
        """Add the rows' gradient to `gradient`, and return their weighted loss."""
        problem, dense = self.problem, slice(1, 1 + rows.dense.shape[1])
        centred = rows.dense - problem.centres
        margins = centred @ weights[dense] + problem.bias * weights[0]
        if len(rows.indices):
            add_products(rows.indptr, rows.indices, rows.values, weights, margins)
        if len(rows.offsets):
            margins += rows.offsets[:, None]
        loss = LogisticLoss() if problem.outputs == 1 else SoftmaxLoss()
        derivatives, _, losses = loss.derivatives(margins.T, rows.labels)
        if len(rows.weights):
            derivatives, losses = derivatives * rows.weights, losses * rows.weights
        gradient[0] += problem.bias * derivatives.sum(axis=1)
        gradient[dense] += (derivatives @ centred).T
        if len(rows.indices):
            by_row = np.ascontiguousarray(derivatives.T)
            add_gradients(rows.indptr, rows.indices, rows.values, by_row, gradient)
        return float(losses.sum())
