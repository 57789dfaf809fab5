"""The worker's side of the parameter server: running an algorithm's step on mini-batches.

A round covers one slice of each shard's rows. No step waits for the network, because all keys of a
round are fetched before it starts. To learn them, the shard makes a dry run, which stops each step
at its `fetch`. The steps then run on a `Client`, a local copy of the fetched rows, and the sum of
their pushes is the shard's answer.
"""

import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from spark_hist_boost.collective.message import Message, as_text, under_prefix, with_prefix
from spark_hist_boost.collective.roles import FETCHED, Shard, Store
from spark_hist_boost.data.arrays import distinct, is_set, numbered
from spark_hist_boost.errors import InputError
from spark_hist_boost.ps.tables import COUNTS, KEYS, REPORT, VALUES, Table, add_rows

SLICE = "/slice"  # in a request: the id of the slice whose steps are to run
COST = f"{REPORT}.cost"  # the sum of what the steps returned
ERROR = f"{REPORT}.error"  # why a step failed, as UTF-8; running it again would not help


class Client:
    """The `servers` argument of a step, through which it fetches and pushes parameters.

    `ParameterServer.run` makes it. A fetch sees this worker's earlier pushes at once, and the
    other workers' pushes from the next round on.

    Attributes
    ----------
    iteration : int
        The number of finished passes over the rows.

    Examples
    --------
    >>> from spark_hist_boost import ps
    >>> def step(batch, servers):  # Move each key's value halfway to 8.
    ...     values = servers.fetch(w=batch.id)
    ...     servers.push("w", batch.id, (8 - values) / 2)
    >>> server = ps.ParameterServer({"w": ps.Vector(3)}, maxIter=2)
    >>> summary = server.run(spark.range(2), step)
    >>> server.collect()["w"]
    array([6., 6., 0.])
    """

    def __init__(self, tables: Mapping[str, Table], fetched: Message, iteration: int) -> None:
        self.iteration = iteration
        self._tables = tables
        self._fetched = {name: under_prefix(name, fetched) for name in tables}
        self._pushes: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {name: [] for name in tables}
        self._applied = dict.fromkeys(tables, 0)  # how many of the pushes are in the local copy

    def fetch(self, **keys: ArrayLike) -> Any:
        """Return the current rows of some keys. Name all of a step's keys in one call.

        Parameters
        ----------
        **keys : array-like of int
            The keys of each table, by its name. They may repeat, and must depend on the batch only.

        Returns
        -------
        ndarray or tuple of ndarray
            A new array with a row for each key, or for several tables a tuple of them, in order.
        """
        rows = [self._look_up(name, self._check_keys(name, keys[name])) for name in keys]
        return rows[0] if len(rows) == 1 else tuple(rows)

    def push(self, name: str, keys: ArrayLike, changes: ArrayLike) -> None:
        """Add changes to the rows of some keys, which need not have been fetched.

        Parameters
        ----------
        name : str
            The table's name.
        keys : array-like of int
            The keys to change. The changes of a repeated key add up.
        changes : array-like
            A row for each key, or anything that broadcasts to that shape.
        """
        keys = self._check_keys(name, keys)
        rows = self._tables[name].zeros(len(keys))
        try:
            np.copyto(rows, changes, casting="same_kind")
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The changes to '{name}' must be {rows.dtype} of shape {rows.shape}: {error}"
            ) from None
        self._pushes[name].append((keys.copy(), rows))

    def _check_keys(self, name: str, keys: ArrayLike) -> np.ndarray:
        if name not in self._tables:
            raise InputError(f"There is no table '{name}', only {', '.join(self._tables)}.")
        keys, size = np.asarray(keys), self._tables[name].shape[0]
        if keys.ndim != 1 or (len(keys) and keys.dtype.kind not in "iu"):
            kind = f"{keys.dtype} of shape {keys.shape}"
            raise InputError(f"The keys of '{name}' must be a list of integers, not {kind}.")
        if len(keys) and (keys.min() < 0 or keys.max() >= size):
            key = keys.min() if keys.min() < 0 else keys.max()
            raise InputError(f"'{name}' has the keys from 0 to {size - 1}, but not {key}.")
        return keys.astype(self._tables[name].key_type, copy=False)

    def _look_up(self, name: str, keys: np.ndarray) -> np.ndarray:
        self._apply_pushes(name)
        local = self._fetched[name]
        if np.array_equal(keys, local[KEYS]):
            return local[VALUES].copy()
        indices, found = _search(local[KEYS], keys)
        if not found.all():
            raise InputError(
                f"A step fetched key {keys[~found][0]} of '{name}' unannounced. A step must name "
                "all its keys in one call of fetch, and they must depend on the batch alone."
            )
        return local[VALUES].take(indices, axis=0)

    def _apply_pushes(self, name: str) -> None:
        """Bring the local copy of a table up to date with this shard's pushes."""
        local, pushes, applied = self._fetched[name], self._pushes[name], self._applied[name]
        if pushes and not applied:  # Until now, the array was shared with other shards.
            local[VALUES] = local[VALUES].copy()
        for keys, changes in pushes[applied:]:
            indices, found = _search(local[KEYS], keys)
            add_rows(local[VALUES], indices[found], changes[found])
        self._applied[name] = len(pushes)

    def _summed_pushes(self) -> Message:
        message: Message = {}
        for name, table in self._tables.items():
            keys, changes = _sum_by_key(table, self._pushes[name])
            counts = {COUNTS: np.ones(len(keys), np.int32)} if table.averaged else {}
            message |= with_prefix(name, {KEYS: keys, VALUES: changes} | counts)
        return message


class _StopStep(BaseException):
    """Ends a step's dry run. It is no Exception, so that the step's own handlers let it pass."""


class _DryRun(Client):
    """Records the keys that a step fetches, and stops the step there."""

    def __init__(self, tables: Mapping[str, Table]) -> None:
        super().__init__(tables, {}, 0)
        self.keys = {name: [np.empty(0, table.key_type)] for name, table in tables.items()}

    def fetch(self, **keys: ArrayLike) -> Any:
        for name in keys:
            checked = self._check_keys(name, keys[name])
            self.keys[name].append(checked)
        raise _StopStep


class Algorithm(Protocol):
    """What runs on the parameter server: how a shard stores its rows, and the step for a batch."""

    def lay_out(self, blocks: Iterable, store: Store) -> None:
        """Write one shard's rows to its store."""

    def load(self, store: Store) -> Any:
        """Return the stored rows, as an object with a `num_rows`."""

    def batch(self, rows: Any, start: int, stop: int) -> Any:
        """Return a range of the loaded rows, in the form that `step` takes."""

    def step(self, batch: Any, servers: Client) -> float | None:
        """Fetch at most once, push, and return the batch's cost."""


def make_slice_id(index: int, slices: int) -> int:
    """Return the id of a round's slice, when every shard cuts its rows into `slices` parts."""
    return index << 32 | slices


class StepShard(Shard):
    """Runs the steps of a round. It has no state, so a push counts once however often it is run."""

    def __init__(
        self, algorithm: Algorithm, tables: Mapping[str, Table], batch_size: int, store: Store
    ) -> None:
        self._algorithm, self._tables, self._batch_size = algorithm, tables, batch_size
        self._rows = algorithm.load(store)
        self._keys_by_slice: dict[int, Message] = {}

    def restore(self, snapshot: Message) -> None:
        pass

    def wants(self, slice_id: int) -> Message:
        """Return the keys that a slice's steps fetch. Every pass fetches the same ones."""
        if slice_id not in self._keys_by_slice:
            dry_run = _DryRun(self._tables)
            for batch in self._batches(slice_id):
                with suppress(_StopStep, Exception):  # An error comes again in `answer`.
                    self._algorithm.step(batch, dry_run)
            self._keys_by_slice[slice_id] = {
                f"{name}.{KEYS}": distinct(np.concatenate(parts))
                for name, parts in dry_run.keys.items()
            }
        return dict(self._keys_by_slice[slice_id])

    def answer(self, request: Message) -> Message:
        """Run a slice's steps, and return their pushes, their cost and any error."""
        client = Client(self._tables, under_prefix(FETCHED, request), int(request["iteration"]))
        report = {COST: np.zeros(1)}
        try:
            for batch in self._batches(int(request[SLICE])):
                report[COST] += float(self._algorithm.step(batch, client) or 0.0)
        except Exception as error:
            report[ERROR] = as_text(_describe(error))
        return client._summed_pushes() | report

    def _batches(self, slice_id: int) -> Iterator[Any]:
        index, slices = divmod(slice_id, 1 << 32)
        first, stop = (self._rows.num_rows * edge // slices for edge in (index, index + 1))
        for start in range(first, stop, self._batch_size):
            yield self._algorithm.batch(self._rows, start, min(start + self._batch_size, stop))


def _search(sorted_keys: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each key's index in `sorted_keys`, and whether it is there."""
    indices = sorted_keys.searchsorted(keys)
    if not len(sorted_keys):
        return indices, np.zeros(len(keys), bool)
    return indices, sorted_keys.take(indices, mode="clip") == keys


def _sum_by_key(
    table: Table, pushes: list[tuple[np.ndarray, np.ndarray]]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct keys of some pushes, ascending, and the sum of each key's changes."""
    if not pushes:
        return np.empty(0, table.key_type), table.zeros(0)
    keys, changes = pushes[0]
    if len(pushes) > 1:
        keys, changes = map(np.concatenate, zip(*pushes, strict=True))
    if is_set(keys):
        return keys, changes
    distinct_keys, indices = numbered(keys)
    sums = table.zeros(len(distinct_keys))
    add_rows(sums, indices, changes)
    return distinct_keys, sums


def _describe(error: Exception) -> str:
    """Return a message with the error, and the line of the user's step that led to it."""
    frames = list(traceback.walk_tb(error.__traceback__))
    # Our frames are told by their module, since a user's folder may have the package's name.
    users = [
        (frame, line)
        for frame, line in frames
        if not frame.f_globals.get("__name__", "").startswith("spark_hist_boost.")
    ]
    frame, line = (users or frames)[0]
    cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
    return f"A step failed at {frame.f_code.co_filename}, line {line}. {cause}"
