"""Writing results safely: a job replaces only what it wrote itself, and nothing that it reads.

Each result gets a manifest, a hidden JSON file that names the job and describes what it wrote. A
folder's manifest lies inside it, and lists its files with their sizes: Spark's files have unique
names, and may be too large to read again. A single file's manifest lies beside it, and has its
digest. What has no manifest, or differs from it, belongs to the user.

Paths are compared by where they lead, so `..`, links, globs and URIs make no difference.
"""

import json
import os
import re
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

import tomli_w
from pyspark.sql import SparkSession

from spark_hist_boost.errors import InputError
from spark_hist_boost.spark.failures import SPARK_ERRORS, blaming_input
from spark_hist_boost.spark.storage import HadoopPath, real_parts, replacing

MODEL, METRICS, REPORT, CONFIG = "model", "metrics.json", "report.html", "resolved.toml"

_MANIFEST = ".written"
_FORMAT_VERSION = 1
_UNREADABLE = (OSError, ValueError, LookupError, TypeError, AttributeError)
_MODEL_ENTRY = re.compile(
    r"input\.json|stages/(0_\w+/)?|(stages/0_\w+/)?(meta)?data/(part-[^/]*|_SUCCESS)?"
)
_METRICS_KEYS = {"rows", "test", "task", "label", "format", "params", "training", "version"}
_CONFIG_KEYS = {"data", "output", "task", "algorithm", "drop", "folds", "set", "grid"}
_REPORT_FORM = re.compile(
    r'(?s)<!doctype html><html lang="en">.*?<p>(Rows: [^<]*|Made by) spark-hist-boost .*'
    r"</body></html>\n"
)


@dataclass(frozen=True)
class Input:
    """The paths that a job reads for one flag."""

    name: str  # the flag and its value, for messages
    roots: list[HadoopPath]  # files, folders or globs
    files: list[str] = field(default_factory=list)  # further absolute paths


def input_of(spark: SparkSession, flag: str, path: str, file_format: str | None = None) -> Input:
    """Find the paths behind a flag's value, which may be the name of a catalog table."""
    if file_format != "table":
        return Input(f"{flag} {path}", [HadoopPath(spark, path)])
    with blaming_input(f"cannot read {path} as table"):
        files = [unquote(uri) for uri in spark.read.table(path).inputFiles()]
    described = []
    with suppress(*SPARK_ERRORS):  # A name such as parquet.`/lake` has files, but no description.
        described = spark.sql("DESCRIBE EXTENDED IDENTIFIER(:name)", {"name": path}).collect()
    locations = [row[1] for row in described if row[0] == "Location" and ":/" in row[1]]
    return Input(f"the table {path}", [HadoopPath(spark, uri) for uri in locations], files)


@contextmanager
def writing_results(
    job: str,
    folder: HadoopPath,
    names: Sequence[str],
    inputs: Sequence[Input],
    replaceable: Sequence[str],
    notes: Sequence[str] = (),
) -> Iterator[HadoopPath]:
    """Yield a scratch folder in which to write `names`. They move to `folder` on success.

    Entering refuses all that would cost the user a file, so enter before any long work. Of the
    job's own earlier results, only those in `replaceable` may be replaced. `notes` are further
    files that go with the results and always replace the job's own. No reader takes them for data.
    """

    def check() -> None:
        for name in [*names, *notes]:
            if problem := _why_foreign(job, folder / name):
                remedy = "move it, or name another --output"
                raise InputError(f"{folder / name} {problem}, so it is never replaced: {remedy}")
        for name in names:
            if name not in replaceable and (folder / name).exists():
                raise InputError(f"{folder / name} exists already: pass --overwrite to replace it")

    for source in inputs:
        _refuse_overlap([folder / name for name in names], source)
    moved = [*names, *notes]  # The manifests of single files join them once they are written.
    with replacing(folder, moved, check) as scratch:
        yield scratch
        for name in [*names, *notes]:
            result, manifest = scratch / name, _manifest_of(scratch / name)
            content = {"job": job, "formatVersion": _FORMAT_VERSION, "files": dict(_files(result))}
            manifest.write_text(json.dumps(content, indent=1) + "\n")
            if not result.is_folder():
                moved.append(manifest.name)


def came_from(job: str, result: HadoopPath) -> bool:
    """Return whether the job once wrote this, whatever has been done to it since."""
    return result.exists() and (_written_by(job, result) is not None or _has_our_form(result))


def _refuse_overlap(results: list[HadoopPath], source: Input) -> None:
    """Refuse a result that holds an input, or that would be read as a part of it next time."""
    read = [*source.files]
    for root in source.roots:
        for path in [root.absolute, *root.matches()]:
            read += [path, *_links_below(path)]
    places = set(map(real_parts, read))
    for result in results:
        parts = real_parts(result.absolute)
        is_inside = any(parts[:depth] in places for depth in range(1, len(parts)))
        if any(place[: len(parts)] == parts for place in places):
            problem = "is or holds what the job reads as"
        elif is_inside or any(root.covers(result) for root in source.roots):
            problem = "would become a part of"
        else:
            continue
        raise InputError(f"{result} {problem} {source.name}: name another --output")


def _links_below(path: str) -> Iterator[str]:
    """Yield the targets of the links in a local folder, since Spark reads those too."""
    host, *names = real_parts(path)
    waiting = [] if host else [os.path.join("/", *names)]
    seen: set[str] = set()
    while waiting:
        for parent, folders, files in os.walk(waiting.pop()):
            below = (os.path.join(parent, name) for name in [*folders, *files])
            targets = {os.path.realpath(link) for link in below if os.path.islink(link)} - seen
            seen |= targets
            waiting += targets
            yield from (f"file:{target}" for target in targets)


def _why_foreign(job: str, result: HadoopPath) -> str | None:
    """Return why the job must not replace `result`, or None if it is absent or the job's own."""
    if result.is_link():
        return "is a link"
    if not result.exists() or (result.is_folder() and not any(result.entries())):
        return None
    written = _written_by(job, result)
    if written is None:
        is_ours = job == "train" and _has_our_form(result)
        return None if is_ours else f"was not written by the {job} job"
    for name, mark in _files(result):
        if written.get(name) != mark:
            changed = f"has {name}, which the {job} job did not write"
            return changed if name else f"has changed since the {job} job wrote it"
    return None


def _manifest_of(result: HadoopPath) -> HadoopPath:
    beside = result.parent / f".{result.name}{_MANIFEST}"
    return result / _MANIFEST if result.is_folder() else beside


def _written_by(job: str, result: HadoopPath) -> dict[str, Any] | None:
    """Return the manifest's `files`, or None if the job left no manifest."""
    with suppress(*_UNREADABLE):
        manifest = json.loads(_manifest_of(result).read_bytes())
        if manifest["job"] == job:
            return dict(manifest["files"])
    return None


def _files(result: HadoopPath) -> Iterator[tuple[str, int | str]]:
    """Yield a folder's entries with their sizes, or an empty name with a single file's digest."""
    if result.is_folder():
        yield from (entry for entry in result.entries() if entry[0] != _MANIFEST)
    else:
        yield "", result.digest()


def _has_our_form(result: HadoopPath) -> bool:
    """Return whether a result without a manifest has the content that the train job writes.

    The job's first version wrote no manifests, and a copy may lack the hidden files. Text must be
    laid out exactly as the job does it, which a comment or a reformatting undoes.
    """
    with suppress(*_UNREADABLE):
        if result.name == MODEL:
            layout = json.loads((result / "input.json").read_bytes())
            names = (name for name, _ in result.entries())
            return "formatVersion" in layout and all(map(_MODEL_ENTRY.fullmatch, names))
        text = result.read_bytes().decode()
        if result.name == METRICS:
            record = json.loads(text)
            return record.keys() >= _METRICS_KEYS and text == json.dumps(record, indent=2) + "\n"
        if result.name == REPORT:
            return bool(_REPORT_FORM.fullmatch(text))
        config, folder = tomllib.loads(text), result.parent
        # A config that was copied here from another run is the user's.
        belongs = config["output"] == folder.absolute or _has_our_form(folder / METRICS)
        return config.keys() >= _CONFIG_KEYS and text == tomli_w.dumps(config) and belongs
    return False
