"""The finished iterations, in the form from which a new shard gets its scores."""

from dataclasses import dataclass, field

import numpy as np

from spark_hist_boost.collective.message import Message
from spark_hist_boost.trees.train.protocol import Step


@dataclass
class History:
    """Under the column learner a step has bits for every row, so saved scores replace old steps."""

    scores: np.ndarray  # (outputs, rows); with no rows until some are saved
    saved_after: int = 0  # the iterations that `scores` include
    steps: list[Step] = field(default_factory=list)  # the later ones

    @property
    def iterations(self) -> int:
        return self.saved_after + len(self.steps)

    def outweighs_scores(self, rows: int) -> bool:
        return sum(step.bitmaps.nbytes for step in self.steps) > 8 * len(self.scores) * rows

    def packed(self) -> Message:
        sizes = np.array([list(map(len, step)) for step in self.steps], np.int64)
        joined = map(np.concatenate, zip(*self.steps, strict=True))
        return {
            "scores": self.scores,
            "saved_after": np.array(self.saved_after),
            "sizes": sizes.reshape(-1, len(Step._fields)),
            **dict(zip(Step._fields, joined, strict=False)),
        }

    @classmethod
    def unpacked(cls, message: Message) -> "History":
        steps = []
        if len(message["sizes"]):
            ends = zip(Step._fields, np.cumsum(message["sizes"], axis=0)[:-1].T, strict=True)
            steps = list(map(Step, *(np.split(message[name], own) for name, own in ends)))
        return cls(message["scores"], int(message["saved_after"]), steps)
