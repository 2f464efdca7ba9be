"""The shapes of real models, from their published configs."""

from __future__ import annotations

import csv
from pathlib import Path

from mindspeed_tp.layout import ModelShape


def _read() -> dict[str, tuple[ModelShape, int]]:
    models = {}
    with Path(__file__).with_name("models.csv").open() as file:
        for row in csv.DictReader(file):
            sizes = (int(row[key]) for key in ("hidden", "heads", "kv_groups", "head_dim", "ffn"))
            hidden, heads, groups, head_size, ffn = sizes
            gated, vocabulary = row["gated"] == "1", int(row["vocab"])
            shape = ModelShape(hidden, heads, groups, head_size, ffn, gated, vocabulary)
            models[row["model"]] = shape, int(row["layers"])
    return models


#: Each model's shape and number of layers.
MODELS = _read()
