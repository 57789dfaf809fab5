"""An MLflow flavour, whose pyfunc serves a model through `serving.load`, without Spark or Java.

An MLflow model of this flavour holds the saved model as it is, in the folder `model`. As in
MLflow's own flavours, `Model.log` and `pyfunc.load_model` call the functions of this module.
"""

import os
import shutil
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlflow.artifacts
import pandas as pd
from mlflow import pyfunc
from mlflow.models import Model

from spark_hist_boost import __version__, serving
from spark_hist_boost.errors import InputError
from spark_hist_boost.serving.saved import find_stages, local_folder

FLAVOR_NAME = "spark_hist_boost"

_DATA, _CODE = "model", "code"
_NEEDS = ["numba", "numpy", "pandas", "pyarrow"]  # all that `serving` imports


def save_model(
    model: Any,
    path: str | os.PathLike[str],
    *,
    signature: Any = None,
    code_paths: Sequence[str] = (),
    extra_pip_requirements: Sequence[str] = (),
    mlflow_model: Model | None = None,
) -> None:
    """Save a model as an MLflow model in a local folder.

    Parameters
    ----------
    model : Model, PipelineModel, str or path-like
        One of our models, or a pipeline or a tuner's model that `serving.load` takes, or the local
        folder of one. Spark itself saves a pipeline or a tuner's model, so on a cluster save it to
        shared storage first, and pass a local copy.
    path : str or path-like
        A folder that does not exist yet.
    signature : mlflow.models.ModelSignature, optional
        The input's columns and types, for MLflow to enforce.
    code_paths : list of str, optional
        Folders of code to keep with the model. With `spark_hist_boost.__path__`, an environment
        that MLflow builds needs nothing more, and has no PySpark.
    extra_pip_requirements : list of str, optional
        Requirements besides Numba, NumPy, pandas and Arrow, such as this package's Git URL.
    mlflow_model : mlflow.models.Model, optional
        The description to add the flavour to. `log_model` passes it.
    """
    folder, described = Path(path).absolute(), mlflow_model or Model()
    if folder.exists():
        raise InputError(f"{path} exists already. Remove it, or choose another path.")
    try:
        _save(model, folder / _DATA)
        serving.load(folder / _DATA)  # What cannot be served is refused now.
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    for code in map(Path, code_paths):
        shutil.copytree(code, folder / _CODE / code.name, ignore=shutil.ignore_patterns("*.pyc"))
    needs = [f"mlflow=={mlflow.__version__}", *(f"{name}=={version(name)}" for name in _NEEDS)]
    (folder / "requirements.txt").write_text("\n".join([*needs, *extra_pip_requirements, ""]))
    python = "{}.{}.{}".format(*sys.version_info)
    environment = (
        f"python: {python}\nbuild_dependencies: [pip]\ndependencies: [-r requirements.txt]\n"
    )
    (folder / "python_env.yaml").write_text(environment)
    conda = f"dependencies: [python={python}, pip, pip: [-r requirements.txt]]\n"
    (folder / "conda.yaml").write_text(conda)
    pyfunc.add_to_model(
        described,
        loader_module=__name__,
        data=_DATA,
        code=_CODE if code_paths else None,
        conda_env="conda.yaml",
        python_env="python_env.yaml",
    )
    described.add_flavor(FLAVOR_NAME, version=__version__, data=_DATA)
    if signature is not None:
        described.signature = signature
    described.save(folder / "MLmodel")


def log_model(model: Any, name: str = "model", **options: Any) -> Any:
    """Log a model to the current MLflow run.

    Parameters
    ----------
    model : Model, PipelineModel, str or path-like
        As in `save_model`.
    name : str, default "model"
        The model's name in the run.
    **options
        Those of `save_model`, and of MLflow's `Model.log`, such as `registered_model_name`.

    Returns
    -------
    mlflow.models.model.ModelInfo
        Its `model_uri` is what `load_model` and `mlflow.pyfunc.load_model` take.
    """
    return Model.log(None, sys.modules[__name__], name=name, model=model, **options)


def load_model(model_uri: str) -> serving.Scorer:
    """Return the scorer of a logged or saved model. `mlflow.pyfunc.load_model` gives a pyfunc."""
    return serving.load(Path(mlflow.artifacts.download_artifacts(model_uri), _DATA))


def _save(model: Any, folder: Path) -> None:
    if isinstance(model, str | os.PathLike):
        find_stages(model)  # This names the fault in a wrong path.
        shutil.copytree(local_folder(model), folder)
    elif hasattr(model, "saveLocal"):
        model.saveLocal(folder)
    elif hasattr(model, "write"):
        model.save(f"file:{folder}")
    else:
        raise InputError(
            f"model must be a fitted model or its folder, not a {type(model).__name__}."
        )


class _Pyfunc:
    """What `mlflow.pyfunc` calls."""

    def __init__(self, scorer: serving.Scorer) -> None:
        self._scorer = scorer

    def get_raw_model(self) -> serving.Scorer:
        return self._scorer

    def predict(self, rows: Any, params: dict[str, Any] | None = None) -> pd.DataFrame:
        """Return a column for each output. A vector is a list, which JSON can hold."""
        outputs = self._scorer.score(rows)
        return pd.DataFrame({n: x if x.ndim == 1 else x.tolist() for n, x in outputs.items()})


def _load_pyfunc(path: str) -> _Pyfunc:
    return _Pyfunc(serving.load(path))
