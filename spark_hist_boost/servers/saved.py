"""Tables as plain JSON and one Arrow table, with a row for each value other than 0."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_hist_boost.servers.tables import Table

_SCHEMA = pa.schema(
    {"table": pa.string(), "place": pa.int64(), "whole": pa.int64(), "real": pa.float64()}
)


def tables_to_rows(
    tables: Mapping[str, Table], values: Mapping[str, np.ndarray]
) -> tuple[dict[str, Any], pa.Table]:
    parts = [_SCHEMA.empty_table()]
    for name, array in values.items():
        places = np.flatnonzero(array)
        columns = {"table": pa.repeat(name, len(places)), "place": places}
        columns |= dict.fromkeys(["whole", "real"], pa.nulls(len(places)))
        parts.append(pa.table(columns | {_column(array): array.flat[places]}).cast(_SCHEMA))
    rows = pa.concat_tables(parts)
    return {"tables": {name: asdict(t) for name, t in tables.items()}, "values": len(rows)}, rows


def tables_from(
    state: dict[str, Any], rows: pa.Table
) -> tuple[dict[str, Table], dict[str, np.ndarray]]:
    if len(rows) != state["values"]:
        raise ValueError("its values are not those that were saved")
    tables = {n: Table(**t | {"shape": tuple(t["shape"])}) for n, t in state["tables"].items()}
    values = {name: table.zeros(table.shape[0]) for name, table in tables.items()}
    for name, array in values.items():
        own = rows.filter(pc.field("table") == name)
        array.flat[own["place"].to_numpy()] = own[_column(array)].to_numpy()
    return tables, values


def _column(array: np.ndarray) -> str:
    return "whole" if array.dtype.kind == "i" else "real"
