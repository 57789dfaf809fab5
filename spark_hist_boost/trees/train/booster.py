"""The boosting loop: open an iteration, grow a tree for each output, and give them their values.

Linked workers each run it, and reach the same trees because all their sums are exact. Where the
workers cannot reach each other, as under `jobs`, the driver runs it, and each question is a round.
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
from spark_hist_boost.losses.regression import RobustLoss
from spark_hist_boost.steps import Loop, Step
from spark_hist_boost.trees.hist.batch import Splits
from spark_hist_boost.trees.hist.gain import SplitParams
from spark_hist_boost.trees.train import robust, sampling
from spark_hist_boost.trees.train.grower import Grower
from spark_hist_boost.trees.train.leaves import finished_trees
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.protocol import (
    FINISHED,
    SCORES,
    Outcome,
    Partitions,
    Request,
    Update,
    any_scale,
    raise_fault,
)
from spark_hist_boost.trees.train.scored_rows import EXPONENTS, MAGNITUDES, PEAKS

_LEAST_SUM, _LARGEST_SUM = 1e-130, 1e150  # gains square them


class Start(NamedTuple):
    """What the loop needs to know of the iterations before its first."""

    iterations: np.ndarray  # (): how many
    unsaved_bytes: np.ndarray  # (): of the bitmaps since the scores were last saved
    last_leaves: np.ndarray  # the values of the last one's
    last_loss: np.ndarray  # (): the mean, before the last one


class Shards:
    """All shards as one. Each question first brings them to the state that the grower is in."""

    def __init__(self, grower: Grower, send: Callable[[Request], Message]) -> None:
        self._grower, self._send = grower, send
        self.iteration, self.scale, self.top, self.splits_sent = 0, any_scale(is_low=False), 0.0, 0

    def ask(self, asked: Message, previous: Update | None = None) -> Message:
        """Returns their merged answers."""
        new, draws = self._grower.partitions(self.top, self.splits_sent), self._grower.sampler.draws
        result = self._send(Request(self.iteration, self.scale, draws, new, previous, asked))
        raise_fault(result)
        self.splits_sent += len(new.nodes)
        return result


class SplitFinder:
    """How the workers share the search for a batch's splits."""

    best: Splits  # stacked: where its steps leave them

    def steps(self, params: SplitParams, scale: np.ndarray) -> list[Step]:
        raise NotImplementedError

    def opening_questions(self) -> Message:
        """What it would like to ask along with an iteration's opening."""
        return {}

    def begin(self, opening: Message | None) -> None:
        """Before an iteration's first batch. The opening's answer comes if it still holds."""

    def end(self) -> None:
        """After its last."""


class Booster:
    def __init__(
        self, problem: Problem, grower: Grower, shards: Shards, finder: SplitFinder
    ) -> None:
        self._problem, self._grower, self._shards = problem, grower, shards
        self._finder = finder
        self._loops: dict[bytes, tuple[SplitParams, Loop]] = {}  # by scale
        # The last of the even and of the odd iterations, as guesses.
        self._scales = [any_scale(is_low=problem.allows_low_precision)] * 2
        self._untold: Update | None = None  # from its iteration's end until its outcome

    def outcomes(self, start: Start) -> Iterator[Outcome]:
        """One for the model as it is, and one after each further iteration."""
        problem, grower, shards = self._problem, self._grower, self._shards
        unsaved, last = int(start.unsaved_bytes), (start.last_leaves, float(start.last_loss))
        rest, nodes, masks = None, np.empty(0, FINISHED), grower.splits.masks[:0]
        for number in range(int(start.iterations), problem.settings.max_iter + 1):
            bounds = robust.bounds_to_try(problem, number, *last)
            shards.iteration, shards.top, shards.splits_sent = number, 0.0, 0
            grower.sampler.draw(problem.earlier_iterations + number)
            grower.plant(bounds[0])
            growing = number < problem.settings.max_iter
            saving = growing and problem.settings.by_column and unsaved > problem.score_bytes
            loss, result = self._open(rest, growing=growing, saving=saving)
            figures = [loss, *(problem.validation.values(result) if problem.validation else ())]
            update, self._untold = self._untold, None
            yield Outcome(update, nodes, masks, np.array(figures), result.get(SCORES, np.empty(0)))
            if not growing:
                return
            params, loop = self._loop_for(shards.scale)
            loop.run()
            for further in bounds[1:]:
                if not grower.splits.span[1]:
                    grower.plant(further)
                    loop.run()
            self._finder.end()
            nodes, masks, *leaves = finished_trees(problem, grower, params, number, shards.ask)
            rest = self._untold = Update(*grower.partitions(shards.top), *leaves)
            if shards.splits_sent:
                rest = Update(*grower.partitions(shards.top, shards.splits_sent), *leaves)
            unsaved = unsaved * (not saving) + self._untold.bitmaps.nbytes
            last = leaves[1], loss

    def under_way(self) -> Partitions:
        """The splits since the last outcome."""
        return (
            self._untold.partitions if self._untold else self._grower.partitions(self._shards.top)
        )

    def _loop_for(self, scale: np.ndarray) -> tuple[SplitParams, Loop]:
        """The steps are bound anew for another scale, which is rare. Robust losses have two."""
        if (key := scale.tobytes()) not in self._loops:
            params, finder = self._problem.split_params(scale), self._finder
            steps = self._grower.steps(params, finder.steps(params, scale), finder.best)
            self._loops = dict([*self._loops.items()][-1:]) | {key: (params, Loop(steps))}
        return self._loops[key]

    def _open(
        self, previous: Update | None, *, growing: bool, saving: bool
    ) -> tuple[float, Message]:
        """Bring the shards' scores and gradients up to date. Returns the mean loss and the reports.

        The right scale follows from the gradients, which this very question computes. It is rare
        that the guess is wrong and it has to be asked again.
        """
        problem, shards = self._problem, self._shards
        overall = problem.earlier_iterations + shards.iteration
        by_gradient = sampling.samples_by_gradient(problem.settings, overall)
        asked = dict.fromkeys(["opening", *["saving"] * saving], np.empty(0))
        asked |= self._finder.opening_questions() if growing and not by_gradient else {}
        # A robust loss's gradients take turns.
        turn = shards.iteration % 2 * isinstance(problem.loss, RobustLoss)
        shards.scale = self._scales[turn]
        result = shards.ask(asked, previous)
        loss, self._scales[turn] = self._loss_and_scale(result, by_gradient)
        is_right = self._scales[turn].tobytes() == shards.scale.tobytes()
        if growing:
            shards.scale = self._scales[turn]
            if by_gradient:
                shards.top = sampling.least_top_importance(problem.settings, result)
            self._finder.begin(result if is_right and not by_gradient else None)
        return float(loss / problem.total_weight), result

    def _loss_and_scale(self, result: Message, by_gradient: bool) -> tuple[Fraction, np.ndarray]:
        number, magnitudes = self._shards.iteration, result[MAGNITUDES]
        gradients, hessians, loss = map(from_digits, expected(magnitudes, np.int64, (3, DIGITS)))
        peaks = expected(result[PEAKS], np.int64, (2,))
        if by_gradient:
            share = Fraction(sampling.other_share(self._problem.settings))
            gradients, hessians = gradients / share, hessians / share
            peaks = peaks + math.frexp(1 / share)[1]
        if max(gradients, hessians) > _LARGEST_SUM or loss > _LARGEST_SUM**2:
            raise InputError(
                f"The gradients overflowed after {number} iterations. Scale down the "
                "label, weight or offset column, lower stepSize, or set maxLeafStep."
            )
        if not number and 0 < gradients < _LEAST_SUM:
            raise InputError("The gradients underflow. Scale up the label or weight column.")
        exponents = expected(result[EXPONENTS], np.int64, (2, 3))
        return loss, self._problem.scale_for([gradients, hessians], exponents, peaks)
