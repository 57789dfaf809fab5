"""A job's results replace earlier ones only on request."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from spark_hist_boost.cluster.storage import HadoopPath, replacing
from spark_hist_boost.errors import InputError


def writing_results(
    folder: HadoopPath, names: Sequence[str], overwrite: bool, *, also: Sequence[str] = ()
) -> AbstractContextManager[HadoopPath]:
    """As `replacing`. The names in `also` are replaced whatever `overwrite` says."""

    def refuse_existing() -> None:
        for name in names:
            if not overwrite and (folder / name).exists():
                raise InputError(f"{folder / name} exists already: pass --overwrite to replace it")

    return replacing(folder, [*names, *also], refuse_existing)
