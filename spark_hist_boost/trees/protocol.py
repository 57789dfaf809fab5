"""The messages between the tree learner, its shards and its owners.

One iteration grows one tree for each of the loss's outputs. Its nodes are numbered together: the
roots from 0, then two children for each split, in the order in which splits were first sent.

A request has:
    iteration    how many iterations are finished
    scale        the shifts that turn gradients and hessians into integers
    split.*      all of this iteration's splits so far, as `Splits`
    draws        uint64 (outputs, 2): each tree's sample of the columns, as a `Draw`
    build.*      `nodes` whose histograms are wanted (there may be none), and their `outputs`
    search.*     for the owners: the nodes to find splits for, as `Searches`
    keep         for the owners: the nodes whose histograms are still needed
    previous.*   only when opening an iteration: the one just finished, as a `Step`
    opening      present when opening an iteration

An answer has:
    ...          the built nodes' histograms, as `histogram.as_message` names them
    magnitudes   only when opening: the sums of |gradient|, hessian and loss, as exact digits

A result has `Found`'s arrays, and the magnitudes. `voting.py` has its own answers.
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
    """A node's histogram is `build.nodes[built]`'s, or else its parent's less that one."""

    nodes: np.ndarray
    built: np.ndarray
    parents: np.ndarray  # NO_NODE for a node that is built itself
    outputs: np.ndarray
    draws: np.ndarray  # uint64 (nodes, 2)


class Found(NamedTuple):
    """The best split of each searched node."""

    scores: np.ndarray  # as in `Candidate`
    gains: np.ndarray
    columns: np.ndarray  # -1 where no split is allowed
    totals: np.ndarray  # int64 (nodes, 3): the node's sums
    lefts: np.ndarray  # its left child's
    masks: np.ndarray
    sizes: np.ndarray  # the bytes of its histogram on any one owner

    @classmethod
    def nothing(cls, nodes: int, mask_bytes: int) -> "Found":
        scores, gains = np.zeros((2, nodes))
        totals, lefts = np.zeros((2, nodes, 3), np.int64)
        masks, sizes = np.zeros((nodes, mask_bytes), np.uint8), np.zeros(nodes, np.int64)
        return cls(scores, gains, np.full(nodes, -1), totals, lefts, masks, sizes)


def best_of(results: list[Message]) -> Message:
    """Each node's best split among the owners'."""
    found = Found(*(np.array([result[name] for result in results]) for name in Found._fields))
    winners = np.lexsort((found.columns, -found.scores, found.columns < 0), axis=0)[0]
    best = Found(*(array[winners, np.arange(len(winners))] for array in found))
    return best._replace(sizes=found.sizes.max(axis=0))._asdict()


def passed_on(answer: Message) -> Message:
    """What the first owner hands to the learner as it is."""
    return {name: answer[name] for name in ["magnitudes"] if name in answer}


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
