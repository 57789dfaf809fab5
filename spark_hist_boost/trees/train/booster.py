"""The boosting loop. One iteration, in `Booster.outcomes`, goes like this:

1. The shards add the last trees' leaf values to their scores, and compute new gradient pairs
   (`shard.py`, `scored_rows.py`). Their reports give the loss, the metrics and the pairs' scale.
2. The grower grows a tree for each output (`grower.py`). For each batch of nodes, a `SplitFinder`
   (`parallel/`) has the rows partitioned, the histograms built and summed, and the splits searched.
3. The leaves get their values (`leaves.py`), and the trees become an `Outcome` for the driver.

Workers that can reach each other all run this loop, and get the same trees because all their sums
are exact. Otherwise, as under `jobs`, the driver runs it, and each request is a round.
"""

import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from spark_hist_boost.collective.message import Message
from spark_hist_boost.collective.roles import expected
from spark_hist_boost.errors import InputError
from spark_hist_boost.losses.exact import DIGITS, from_digits
from spark_hist_boost.steps import Loop, Step
from spark_hist_boost.trees.hist.batch import BestSplits
from spark_hist_boost.trees.hist.gain import SplitParams
from spark_hist_boost.trees.train import protocol, robust, sampling
from spark_hist_boost.trees.train.grower import Grower
from spark_hist_boost.trees.train.history import Droppable
from spark_hist_boost.trees.train.leaves import finish_trees
from spark_hist_boost.trees.train.problem import Bounds, Problem
from spark_hist_boost.trees.train.protocol import Outcome, Partitions, Request, Update
from spark_hist_boost.trees.train.scored_rows import EXPONENTS, MAGNITUDES, PEAKS

_MIN_SUM, _MAX_SUM = 1e-130, 1e150  # A gain squares the gradients' sum, which must stay in range.


class Start(NamedTuple):
    """What the loop needs to know of the iterations before its first."""

    iterations: np.ndarray  # (): their number
    unsaved_bytes: np.ndarray  # (): the size of their bitmaps since the scores were last saved
    last_leaves: np.ndarray  # the last one's `protocol.leaves_in`
    last_loss: np.ndarray  # (): the mean loss before the last one


class Shards:
    """All shards, addressed as one. Each request first brings them to the grower's state."""

    def __init__(self, grower: Grower, send: Callable[[Request], Message]) -> None:
        self._grower, self._send = grower, send
        self.scale = protocol.placeholder_scale(is_low=False)
        self.loss_state = np.empty(0)
        self.start_iteration(0, [])

    def start_iteration(self, iteration: int, dropped: list[Update]) -> None:
        self.iteration, self.goss_threshold, self.splits_sent = iteration, 0.0, 0
        self._dropped = dropped

    def ask(self, asked: Message, previous: Update | None = None) -> Message:
        """Send a request with the splits that they have not seen, and return the merged answers."""
        unsent = self._grower.partitions(self.goss_threshold, self.splits_sent)
        samples = self._grower.sampler.tree_samples
        state = previous, self._dropped if previous else [], self.loss_state
        result = self._send(Request(self.iteration, self.scale, samples, unsent, *state, asked))
        protocol.raise_reported_error(result)
        self.splits_sent += len(unsent.nodes)
        return result


class SplitFinder:
    """How the workers share the search for a batch's splits. `parallel/` has the subclasses."""

    def __init__(self, problem: Problem, grower: Grower, shards: Shards) -> None:
        self._problem, self._grower, self._shards = problem, grower, shards
        self.best = BestSplits.stacked(grower.cost_model.capacity, problem.layout.mask_bytes)

    def steps(self, params: SplitParams, scale: np.ndarray) -> list[Step]:
        """Return the steps that leave the splits of the grower's batch in `best`."""
        raise NotImplementedError

    def root_request(self) -> Message:
        """Return what to ask about the roots along with the gradients, which saves a round."""
        return {}

    def begin(self, result: Message | None) -> None:
        """Prepare for the roots. `result` is None if the shards' gradient pairs are outdated."""

    def end(self) -> None:
        """Finish up after an iteration's last batch."""


class Booster:
    """Runs the boosting loop, on a worker or on the driver."""

    def __init__(
        self, problem: Problem, grower: Grower, shards: Shards, finder: SplitFinder
    ) -> None:
        self._problem, self._grower, self._shards, self._finder = problem, grower, shards, finder
        self._loops: dict[bytes, tuple[SplitParams, Loop]] = {}  # for the last two scales
        self._last_scales = [protocol.placeholder_scale(is_low=problem.allows_low_precision)] * 2
        self._unreported: Update | None = None  # an iteration that has ended, but has no outcome

    def outcomes(self, start: Start, updates: list[Update]) -> Iterator[Outcome]:
        """Yield an outcome for the model of `updates`, and one after each further iteration."""
        problem, grower, shards = self._problem, self._grower, self._shards
        settings, unsaved_bytes = problem.settings, int(start.unsaved_bytes)
        droppable = Droppable(settings.dropout, updates)
        last_leaves, loss = start.last_leaves, float(start.last_loss)
        nodes, masks = np.empty(0, protocol.FINISHED), grower.splits.masks[:0]
        unsent: Update | None = None
        for iteration in range(int(start.iterations), settings.max_iter + 1):
            bounds = robust.bounds_to_try(problem, iteration, last_leaves, loss)
            shards.start_iteration(iteration, droppable.dropped())
            grower.sampler.sample_trees(problem.earlier_iterations + iteration)
            grower.reset(bounds[0])

            # The new gradients come with the last trees' loss, so only now is their outcome known.
            growing = iteration < settings.max_iter
            saving = growing and settings.by_column and unsaved_bytes > problem.score_bytes
            loss, result = self._update_gradients(unsent, growing=growing, saving=saving)
            metrics = problem.validation.values(result) if problem.validation else []
            scores = result.get(protocol.SCORES, np.empty(0))
            update, self._unreported = self._unreported, None
            yield Outcome(update, nodes, masks, np.array([loss, *metrics]), scores)
            if not growing:
                return

            params = self._grow_trees(bounds[1:])
            trees = finish_trees(problem, grower, params, iteration, shards.ask)
            nodes, masks, leaves, leaf_values = trees
            unsent = self._unreported = Update(*self.under_way(), leaves, leaf_values)
            droppable.append(unsent)
            last_leaves = protocol.leaves_in(nodes)
            unsaved_bytes = (0 if saving else unsaved_bytes) + unsent.bitmaps.nbytes
            if shards.splits_sent:
                rest = grower.partitions(shards.goss_threshold, shards.splits_sent)
                unsent = Update(*rest, leaves, leaf_values)

    def under_way(self) -> Partitions:
        """Return the splits since the last outcome."""
        if self._unreported:
            return self._unreported.partitions
        return self._grower.partitions(self._shards.goss_threshold)

    @property
    def loss_state(self) -> np.ndarray:
        return self._shards.loss_state

    def _update_gradients(
        self, previous: Update | None, *, growing: bool, saving: bool
    ) -> tuple[float, Message]:
        """Update the shards' scores and gradient pairs. Return the mean loss and their reports.

        The right scale follows from the gradients that this request computes, so the last scale
        serves as a guess. In the rare case that it is wrong, the next request computes them again.
        """
        problem, shards = self._problem, self._shards
        goss = sampling.uses_goss(problem.settings, problem.earlier_iterations + shards.iteration)
        shards.loss_state = problem.loss.pool(
            lambda question: shards.ask({"pooled": question}, previous)[protocol.POOLED]
        )
        asked = {"gradients": np.empty(0)}
        if saving:
            asked["scores"] = np.empty(0)
        if growing and not goss:
            asked |= self._finder.root_request()
        # A robust loss alternates between two kinds of gradient, each with its own scale.
        kind = shards.iteration % 2 if problem.loss.is_robust else 0
        guess = shards.scale = self._last_scales[kind]
        result = shards.ask(asked, previous)
        loss, scale = self._loss_and_scale(result, goss)
        self._last_scales[kind] = scale
        if growing:
            shards.scale = scale
            if goss:
                shards.goss_threshold = sampling.goss_threshold(problem.settings, result)
            self._finder.begin(result if scale.tobytes() == guess.tobytes() and not goss else None)
        return float(loss / problem.total_weight), result

    def _grow_trees(self, fallback_bounds: list[Bounds]) -> SplitParams:
        """Grow the trees, under further bounds while none has a split. Return the params used."""
        scale, finder = self._shards.scale, self._finder
        if (key := scale.tobytes()) not in self._loops:  # Steps are bound to their params.
            if len(self._loops) == 2:
                del self._loops[next(iter(self._loops))]
            params = self._problem.split_params(scale)
            steps = self._grower.steps(params, finder.steps(params, scale), finder.best)
            self._loops[key] = params, Loop(steps)
        params, loop = self._loops[key]
        loop.run()
        for bounds in fallback_bounds:
            if len(self._grower.nodes) == self._problem.outputs:
                self._grower.reset(bounds)
                loop.run()
        finder.end()
        return params

    def _loss_and_scale(self, result: Message, goss: bool) -> tuple[Fraction, np.ndarray]:
        """Check the gradients' sums, and return the total loss and the scale that suits them."""
        iteration, magnitudes = self._shards.iteration, result[MAGNITUDES]
        gradients, hessians, loss = map(from_digits, expected(magnitudes, np.int64, (3, DIGITS)))
        peaks = expected(result[PEAKS], np.int64, (2,))
        if goss:  # GOSS is yet to amplify the rows that it samples.
            rate = Fraction(sampling.goss_rate(self._problem.settings))
            gradients, hessians = gradients / rate, hessians / rate
            peaks = peaks + math.frexp(1 / rate)[1]
        if max(gradients, hessians) > _MAX_SUM or abs(loss) > _MAX_SUM**2:
            raise InputError(
                f"The gradients overflowed after {iteration} iterations. Scale down the "
                "label, weight or offset column, lower stepSize, or set maxLeafStep."
            )
        if iteration == 0 and 0 < gradients < _MIN_SUM:
            raise InputError("The gradients underflow. Scale up the label or weight column.")
        exponents = expected(result[EXPONENTS], np.int64, (2, 3))
        return loss, self._problem.scale_for([gradients, hessians], exponents, peaks)
