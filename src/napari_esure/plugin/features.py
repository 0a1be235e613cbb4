"""Putting measurements into the features of a Labels or Shapes layer, beside the user's own columns.

Features are a pandas table. A Shapes layer has a row for each shape. A Labels layer has a row for each label that its
column ``index`` names, or without that column, one for each label from 0 upwards.
"""

from typing import Any

import numpy as np
from napari.layers import Labels

from napari_esure.measurement.table import Table

OWN_COLUMNS_KEY = "napari_esure_features"  # in a layer's metadata: the columns that the last measurement added
TAKEN_NAME_SUFFIX = " (measured)"  # for a column whose name the user has given to one of their own


def merge_features(layer: Any, by_label: Table) -> None:
    """Add the columns of a table with a row for each label, in place of those of any earlier measurement."""
    features = layer.features.drop(columns=layer.metadata.get(OWN_COLUMNS_KEY, []), errors="ignore")
    labels = by_label["label"]
    if isinstance(layer, Labels):
        features = _with_row_for_each(features, labels)
        row_labels = features["index"].tolist()
    else:
        row_labels = list(range(1, len(features) + 1))

    positions = {label: position for position, label in enumerate(labels.tolist())}
    sources = [positions.get(label, -1) for label in row_labels]  # -1 picks the NaN that is appended below
    added = []
    for name, column in by_label.items():
        if name == "label":
            continue
        while name in features.columns:
            name += TAKEN_NAME_SUFFIX
        features[name] = np.append(column, np.nan)[sources]
        added.append(name)
    layer.features = features
    layer.metadata[OWN_COLUMNS_KEY] = added


def _with_row_for_each(features: Any, labels: Any) -> Any:
    """Return the features of a Labels layer with a column ``index``, and a row for each of these labels."""
    known = features["index"].tolist() if "index" in features.columns else list(range(len(features)))
    new = sorted(set(labels.tolist()) - set(known))
    if new:
        # The new rows are empty. pandas would turn whole numbers and booleans into floats to hold that.
        exact = {name: object for name, dtype in features.dtypes.items() if dtype.kind in "biu"}
        features = features.astype(exact).reindex(range(len(known) + len(new)))
    return features.assign(index=known + new)
