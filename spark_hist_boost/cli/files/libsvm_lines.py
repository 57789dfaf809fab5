"""A batch of libsvm lines, as arrays. Spark's own reader takes only the strictest form."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_hist_boost.data.features import SPARSE_VECTOR
from spark_hist_boost.data.runs import offsets_of
from spark_hist_boost.errors import InputError

LARGEST_INDEX = 2**31 - 2
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|(?i:[-+]?(nan|inf|infinity))"
_LINE = rf"^({_NUMBER})([ \t]+qid:\d{{1,18}})?([ \t]+\d{{1,10}}:({_NUMBER}))*$"


class Lines(NamedTuple):
    labels: np.ndarray
    queries: pa.Array  # null without a qid
    offsets: np.ndarray  # of each line's entries, and then their number
    indices: np.ndarray  # as written, ascending within a line
    values: np.ndarray

    def vectors(self, first_index: int, width: int) -> pa.Array:
        """As VectorUDT's struct. Slots beyond `width` are left out."""
        kept, rows = self.indices - first_index < width, len(self.labels)
        offsets = pa.array(offsets_of(kept)[self.offsets], pa.int32())
        fields = {
            "type": np.full(rows, SPARSE_VECTOR, np.int8),
            "size": np.full(rows, width, np.int32),
            "indices": pa.ListArray.from_arrays(
                offsets, (self.indices[kept] - first_index).astype(np.int32)
            ),
            "values": pa.ListArray.from_arrays(offsets, self.values[kept]),
        }
        return pa.StructArray.from_arrays(list(fields.values()), list(fields))


def parse(text: pa.Array) -> Lines:
    """Comments and blank lines are dropped."""
    text = pc.ascii_trim_whitespace(pc.replace_substring_regex(text, "#.*", ""))
    text = text.filter(pc.not_equal(text, ""))
    malformed = pc.invert(pc.match_substring_regex(text, _LINE))
    _refuse(text.filter(malformed), "is not 'LABEL [qid:QUERY] INDEX:VALUE ...'")
    queries = pc.struct_field(pc.extract_regex(text, r"qid:(?P<query>\d+)"), 0).cast(pa.int64())
    entries = pc.replace_substring_regex(text, r"[ \t]+qid:\d+", "")
    words = pc.ascii_split_whitespace(pc.replace_substring(entries, ":", " "))
    numbers = words.flatten().cast(pa.float64()).to_numpy()
    lengths = pc.list_value_length(words).to_numpy()
    starts = offsets_of(lengths)[:-1]
    indices, values = np.delete(numbers, starts).reshape(-1, 2).T
    line = np.repeat(np.arange(len(text)), lengths // 2)
    _refuse(text.take(line[indices > LARGEST_INDEX]), f"has an index above {LARGEST_INDEX:,}")
    keys = line << 31 | indices.astype(np.int64)
    order = np.argsort(keys, kind="stable")
    _refuse(text.take(line[1:][np.diff(keys[order]) == 0]), "has an index twice")
    ascending = indices[order].astype(np.int64), values[order]
    return Lines(numbers[starts], queries, offsets_of(lengths // 2), *ascending)


def _refuse(lines: pa.Array, problem: str) -> None:
    if len(lines):
        shown = lines.cast(pa.binary())[0].as_py()[:200].decode(errors="replace")
        raise InputError(f"a line {problem}: {shown!r}")
