"""The messages between the tree learner, its shards and its owner.

One iteration grows one tree for each of the loss's outputs. Its nodes are numbered together: the
roots from 0, then two children for each split, in the order in which splits were first sent.

A request has:
    iteration    how many iterations are finished
    scale        the shifts that turn gradients and hessians into integers
    split.*      all of this iteration's splits so far, as `Splits`
    build        the nodes whose histograms are wanted; may be empty
    search.*     for the owner: the nodes to find splits for, as `Searches`
    previous.*   only when opening an iteration: the one just finished, as a `Step`
    opening      present when opening an iteration

An answer has:
    histograms   int64 (built nodes, bins, 3)
    magnitudes   only when opening: the sums of |gradient|, hessian and loss, as exact digits

A result has `Found`'s arrays, and the magnitudes.
"""

from typing import NamedTuple

import numpy as np

from spark_hist_boost.rounds.message import Message

NO_NODE = -1


class Splits(NamedTuple):
    nodes: np.ndarray
    columns: np.ndarray
    masks: np.ndarray  # uint8 (splits, bytes): a bit for each bin, set if it goes left


class Step(NamedTuple):
    """A finished iteration. It may have splits below its leaves: tried, but not kept."""

    nodes: np.ndarray
    columns: np.ndarray
    masks: np.ndarray
    leaves: np.ndarray
    values: np.ndarray

    @property
    def splits(self) -> Splits:
        return Splits(self.nodes, self.columns, self.masks)


class Searches(NamedTuple):
    """A node's histogram is `build[built]`'s, or else its parent's less that one."""

    nodes: np.ndarray
    built: np.ndarray
    parents: np.ndarray  # NO_NODE for a node that is built itself
    trees: np.ndarray  # counted over the whole ensemble
    keys: np.ndarray  # uint64, for sampling features


class Found(NamedTuple):
    """The best split of each searched node."""

    gains: np.ndarray
    columns: np.ndarray  # -1 where no split is allowed
    totals: np.ndarray  # int64 (nodes, 3): the node's sums
    lefts: np.ndarray  # its left child's
    masks: np.ndarray


def pack_steps(steps: list[Step]) -> Message:
    """A snapshot: all finished iterations."""
    sizes = np.array([(len(step.nodes), len(step.leaves)) for step in steps], np.int64)
    joined = map(np.concatenate, zip(*steps, strict=True))
    return {"sizes": sizes.reshape(-1, 2), **dict(zip(Step._fields, joined, strict=False))}


def unpack_steps(snapshot: Message) -> list[Step]:
    if not len(snapshot["sizes"]):
        return []
    split_ends, leaf_ends = np.cumsum(snapshot["sizes"], axis=0)[:-1].T
    fields = (
        np.split(snapshot[name], split_ends if name in Splits._fields else leaf_ends)
        for name in Step._fields
    )
    return list(map(Step, *fields))
