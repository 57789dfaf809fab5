"""The messages between the tree learner, its shards and its owners.

One iteration grows one tree for each of the loss's outputs. Its nodes are numbered together: the
roots from 0, then two children for each split, in the order in which splits were first sent.

An answer has the built nodes' histograms, as `histogram.as_message` names them, and a result has
`Found`'s arrays. Both have the reports (`reports.py`). `voting.py` and `column_shard.py` have their
own answers.
"""

from typing import NamedTuple

import numpy as np

from spark_hist_boost.collective.message import Message, under_prefix, with_prefix

NO_NODE = -1
SIDES = "sides"  # the prefix of a searched node's bitmap, by its place in the search

# A scale is int64 (3,): the shifts that turn gradients and hessians into integers, and then 1 for
# low precision or 0 for full.
IS_LOW = 2
ANY_SCALE = np.zeros(3, np.int64)

ListedSplit = tuple[int, int, np.ndarray]  # its node, its column and its bitmap


class Splits(NamedTuple):
    """A run of an iteration's splits."""

    earlier: np.ndarray  # (1,): how many come before these
    top: np.ndarray  # (1,): under GOSS, the importance from which a row is kept; 0 keeps them all
    nodes: np.ndarray
    columns: np.ndarray
    lengths: np.ndarray  # of each one's part of `bitmaps`
    bitmaps: np.ndarray  # uint8: a set bit sends a bin left or, under the column learner, a row

    def listed(self, first: int) -> list[ListedSplit]:
        stops = self.lengths.cumsum().tolist()
        table = zip(self.nodes.tolist(), self.columns.tolist(), [0, *stops], stops, strict=False)
        return [(node, column, self.bitmaps[a:b]) for node, column, a, b in table][first:]


class Step(NamedTuple):
    """A finished iteration. It may have splits below its leaves: tried, but not kept."""

    earlier: np.ndarray
    top: np.ndarray
    nodes: np.ndarray
    columns: np.ndarray
    lengths: np.ndarray
    bitmaps: np.ndarray
    leaves: np.ndarray
    values: np.ndarray

    @property
    def splits(self) -> Splits:
        return Splits(*self[: len(Splits._fields)])


class Searches(NamedTuple):
    """A node's histogram is that of `builds[built]`, or else its parent's less that one."""

    nodes: np.ndarray
    built: np.ndarray
    parents: np.ndarray  # NO_NODE for a node that is built itself
    outputs: np.ndarray
    draws: np.ndarray  # uint64 (nodes, 2 or more), as `is_drawn` takes them
    bounds: np.ndarray  # (nodes, 2): the least and the greatest step that a child may take


_SPLIT_NAMES, _SEARCH_NAMES, _STEP_NAMES = (
    [f"{prefix}.{name}" for name in kind._fields]
    for prefix, kind in (("split", Splits), ("search", Searches), ("previous", Step))
)


class Request(NamedTuple):
    """`asked` has questions that are answered by reports:

    opening   the sums of |gradient|, hessian and loss, the metrics, and GOSS's sketch
    saving    all rows' scores, under the column learner
    leaves    their residuals: a sketch within `ranges`, or the sums about `centres`
    counted   what is observed and expected in these leaves, and by the whole forest
    """

    iteration: int  # how many are finished
    scale: np.ndarray
    draws: np.ndarray  # uint64 (outputs, 2): each tree's sample of the columns, as a `Draw`
    builds: np.ndarray  # (nodes, 2): those whose histograms are wanted, and their outputs
    keep: np.ndarray  # for the owners: the nodes whose histograms are still needed
    splits: Splits  # those of this iteration that no earlier round has sent
    searches: Searches  # for the owners
    previous: Step | None  # when opening an iteration: the rest of the one just finished
    asked: Message

    def packed(self) -> Message:
        return {
            "iteration": np.array(self.iteration),
            "scale": self.scale,
            "draws": self.draws,
            "builds": self.builds,
            "keep": self.keep,
            **dict(zip(_SPLIT_NAMES, self.splits, strict=True)),
            **dict(zip(_SEARCH_NAMES, self.searches, strict=True)),
            **dict(zip(_STEP_NAMES, self.previous or (), strict=False)),
            **with_prefix("ask", self.asked),
        }

    @classmethod
    def unpacked(cls, message: Message) -> "Request":
        get = message.__getitem__
        return cls(
            int(message["iteration"]),
            message["scale"],
            message["draws"],
            message["builds"],
            message["keep"],
            Splits._make(map(get, _SPLIT_NAMES)),
            Searches._make(map(get, _SEARCH_NAMES)),
            Step._make(map(get, _STEP_NAMES)) if _STEP_NAMES[0] in message else None,
            under_prefix("ask", message),
        )


class Found(NamedTuple):
    """The best split of each searched node."""

    scores: np.ndarray  # as in `Candidate`
    gains: np.ndarray
    columns: np.ndarray  # -1 where no split is allowed
    totals: np.ndarray  # int64 (nodes, 3): the node's sums
    lefts: np.ndarray  # its left child's
    masks: np.ndarray  # uint8 (nodes, bytes): a bit for each bin, set if it goes left
    thresholds: np.ndarray  # of an exact split, whose mask tells only of missing values; else NaN
    sizes: np.ndarray  # the bytes of its histogram on any one owner

    @classmethod
    def nothing(cls, nodes: int, mask_bytes: int) -> "Found":
        scores, gains = np.zeros((2, nodes))
        totals, lefts = np.zeros((2, nodes, 3), np.int64)
        masks, sizes = np.zeros((nodes, mask_bytes), np.uint8), np.zeros(nodes, np.int64)
        columns, thresholds = np.full(nodes, -1), np.full(nodes, np.nan)
        return cls(scores, gains, columns, totals, lefts, masks, thresholds, sizes)


def best_of(results: list[Message]) -> Message:
    """Each node's best split among the owners'."""
    found = Found(*(np.array([result[name] for result in results]) for name in Found._fields))
    winners = np.lexsort((found.columns, -found.scores, found.columns < 0), axis=0)[0]
    best = Found(*(array[winners, np.arange(len(winners))] for array in found))
    return best._replace(sizes=found.sizes.max(axis=0))._asdict()
