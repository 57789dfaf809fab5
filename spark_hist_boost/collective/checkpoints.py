"""Checkpoints: a learner's state in files, from which a fit resumes after the driver is lost.

A file holds a SHA-256 digest, and then an encoded message: `about` (JSON) and `state.*`. Two files
are written in turn, so that one is whole whenever the driver dies.
"""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Protocol

import numpy as np

from spark_hist_boost.collective import message
from spark_hist_boost.collective.message import (
    Message,
    as_json,
    from_json,
    under_prefix,
    with_prefix,
)
from spark_hist_boost.collective.roles import Learner
from spark_hist_boost.errors import InputError
from spark_hist_boost.progress import logger

FORMAT_VERSION = 2
FILE_NAMES = ("checkpoint-a", "checkpoint-b")
_DIGEST_BYTES = 32
_MAGIC, _MAGIC_AT = b'[["about"', _DIGEST_BYTES + 8  # how the message's header begins, and where


class File(Protocol):
    """A path on any file system. Its failures are OSErrors."""

    def read_bytes(self) -> bytes: ...

    def write_bytes(self, content: bytes, /) -> object: ...

    def unlink(self) -> None: ...


class Checkpoints:
    """One fit's checkpoints. `identity` holds all that decides the model, as JSON values."""

    def __init__(self, files: Sequence[File], interval: int, identity: dict[str, Any]) -> None:
        self._files = list(files)  # The next to be written comes first.
        self._identity = from_json(as_json(identity))
        self._interval = interval
        self.done = 0  # the iterations in the newest checkpoint
        self.choices: dict[str, Any] = {}  # what the fit chose for itself, which is saved too

    def saved_choices(self, of_version_1: dict[str, Any]) -> dict[str, Any] | None:
        """Return the `choices` of the fit that would be resumed, or None if there is none."""
        newest = self._newest()
        return newest[0].get("choices", of_version_1) if newest else None

    @contextmanager
    def resuming(self, learner: Learner) -> Iterator[None]:
        """Resume the learner from the newest checkpoint, and remove the files if the fit ends."""
        if newest := self._newest():
            about, state, file = newest
            learner.resume(state)
            self.done = about["done"]
            self._files.sort(key=lambda other: other is file)
            logger.info("Going on from %s, after %d iterations", file, self.done)
        try:
            self._files[0].write_bytes(b"")
        except OSError as error:
            raise InputError(f"checkpointDir cannot be written to: {error}") from None
        yield
        for file in self._files:
            with suppress(OSError):
                file.unlink()

    @property
    def due(self) -> int:
        """The number of iterations after which the next checkpoint is to be written."""
        return self.done + self._interval

    def save(self, done: int, state: Message) -> None:
        """Write the state after `done` iterations. A failure only logs a warning."""
        about = {"formatVersion": FORMAT_VERSION, "done": done, "identity": self._identity}
        about["choices"] = self.choices
        parts = message.encode({"about": as_json(about)} | with_prefix("state", state))
        digest = hashlib.sha256()
        for part in parts:
            digest.update(part)
        self.done = done
        try:
            self._files[0].write_bytes(b"".join([digest.digest(), *parts]))
            self._files.reverse()
        except OSError as error:
            logger.warning("Going on without the checkpoint after %d iterations: %s", done, error)

    def _newest(self) -> tuple[dict[str, Any], Message, File] | None:
        whole = [(*found, file) for file in self._files if (found := _read(file))]
        if not whole:
            return None
        about, state, file = max(whole, key=lambda entry: entry[0]["done"])
        self._check(about, file)
        return about, state, file

    def _check(self, about: dict[str, Any], file: File) -> None:
        if about["formatVersion"] > FORMAT_VERSION:
            raise InputError(f"{file} is from a newer spark-hist-boost. Upgrade it.")
        theirs = about["identity"]
        if other := [name for name in theirs if theirs[name] != self._identity.get(name)]:
            raise InputError(
                f"{file} is from a fit that differs in: {', '.join(other)}. Give each fit its own "
                "checkpointDir, or delete the checkpoints."
            )


def _read(file: File) -> tuple[dict[str, Any], Message] | None:
    """Return None if the file is absent or torn. Other failures raise, so that it is kept."""
    try:
        content = np.frombuffer(file.read_bytes(), np.uint8)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(f"checkpointDir cannot be read: {error}") from None
    digest, rest = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:].copy()
    if hashlib.sha256(rest.data).digest() != digest.tobytes():
        if not _could_be_torn(content[: _MAGIC_AT + len(_MAGIC)].tobytes()):
            raise InputError(f"{file} is no checkpoint. Move it, or set another checkpointDir.")
        return None
    decoded = message.decode(rest)
    return from_json(decoded["about"]), under_prefix("state", decoded)


def _could_be_torn(start: bytes) -> bool:
    """Return whether a file begins as a checkpoint does, or with the zeros that a crash leaves."""
    start = start.rstrip(b"\0")
    is_text = bool(start) and start[:_DIGEST_BYTES].isascii()
    return not is_text and _MAGIC.startswith(start[_MAGIC_AT:])
