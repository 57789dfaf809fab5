"""Models and samples without a JVM."""

import numpy as np
import pandas as pd
import pyarrow as pa

from spark_hist_boost.data.rows import CENSOR, GROUP, LABEL, OFFSET, WEIGHT
from spark_hist_boost.serving.explaining.blocks import KEY, Block
from spark_hist_boost.serving.explaining.sample import Sample
from spark_hist_boost.serving.links import Value
from spark_hist_boost.serving.models import TreeModel
from spark_hist_boost.serving.schema import InputSchema
from spark_hist_boost.trees.model.ensemble import Ensemble, TreeNode

PARAMS = {"featuresCol": "features", "labelCol": "label", "predictionCol": "prediction"}


def block_of(features, seed=0, **roles):
    """Return a block with random keys. A role with the shape (rows, k) becomes lists."""
    keys = np.random.default_rng(seed).permutation(len(features))
    arrays = {role: np.asarray(a) for role, a in (roles | {KEY: keys}).items() if a is not None}
    return Block(features, {r: pa.array(list(a) if a.ndim == 2 else a) for r, a in arrays.items()})


def sample_of(model, frame, seed=0, **params):
    """Return a `serving` model's sample of a pandas frame, whose queries must lie together."""
    params = PARAMS | params
    names = {role: params.get(f"{role}Col") for role in (LABEL, CENSOR, WEIGHT, OFFSET, GROUP)}
    roles = {role: np.stack(frame[name]) for role, name in names.items() if name}
    roles = {r: a if a.dtype.kind == "U" else a.astype(float) for r, a in roles.items()}
    if GROUP in roles:
        roles[GROUP] = pd.factorize(roles[GROUP])[0]
    features = model.scorer(params).local_reader.read_rows(frame)
    return Sample(model, params, block_of(features, seed, **roles))


def stumps(steps, names, link=None, outputs=1):
    """Return a model with a tree for each (slot, amount), which adds that above 0.5."""
    nodes = []
    for tree, (slot, amount) in enumerate(steps):
        split = TreeNode(tree, 0.0, 2.0, 2, slot, 1.0, threshold=0.5)
        nodes += [split, TreeNode(tree, 0.0, 1.0, 1), TreeNode(tree, amount, 1.0, 1)]
    schema = names if isinstance(names, InputSchema) else InputSchema(len(names), list(names), [])
    return TreeModel(schema, link or Value(), Ensemble.of(nodes, np.zeros(outputs), {}))
