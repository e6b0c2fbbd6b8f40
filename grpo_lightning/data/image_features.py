"""Stops `datasets` from decoding images. By default it decodes them on every read of a row, and fetches any URL."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from grpo_lightning._common.images import IMAGE_COLUMNS
from grpo_lightning._common.lazy import datasets, is_datasets_instance
from grpo_lightning.data.pictures import NOT_FETCHED, WEB_URL
from grpo_lightning.data.prompt_format import PromptFormat
from grpo_lightning.data.table_rows import column_name

# Rows with images are read in small batches, because each row may hold megabytes.
ROWS_AT_ONCE = 8


def image_columns(rows: Any) -> list[str]:
    """The columns of a data set or a stream that have an Image feature, at any depth."""
    return [name for name, feature in (rows.features or {}).items() if _has_image(feature)]


def undecoded(rows: Any, name: str, form: PromptFormat) -> Any:
    """Makes the prompt's images come as {"bytes", "path"} dicts. `datasets` still decodes images in other columns."""
    if not is_datasets_instance(rows, "Dataset", "IterableDataset") or not (columns := image_columns(rows)):
        return rows
    as_read = str if form.fits(list(rows.features)) else column_name
    ours = [one for one in columns if as_read(one) in (*IMAGE_COLUMNS, "prompt", "messages", form.prompt_column)]
    if is_datasets_instance(rows, "IterableDataset"):
        return rows.cast(_features(rows, ours))
    if rows.format["type"] == "custom":  # The user's transform expects PIL images.
        ours = []
    if not form.fetch_image_urls:
        _refuse_urls(rows, [one for one in columns if one not in ours], name)
    return _with_features(rows, ours) if ours else rows


def _refuse_urls(rows: Any, columns: list[str], name: str) -> None:
    for index, row in enumerate(_with_features(rows, columns).select_columns(columns) if columns else ()):
        if url := next(_urls(row), None):
            raise ValueError(f"{name}, row {index} (counting from 0), has the image {url!r:.200}, which {NOT_FETCHED}")


def _urls(cell: Any) -> Iterator[str]:
    if isinstance(cell, dict) and cell.keys() == {"bytes", "path"}:
        if cell["bytes"] is None and WEB_URL.search(cell["path"] or ""):
            yield cell["path"]
    elif isinstance(cell, dict | list):
        for member in cell.values() if isinstance(cell, dict) else cell:
            yield from _urls(member)


def _with_features(rows: Any, columns: list[str]) -> Any:
    """Replaces only the features. `Dataset.cast` would give the same table, but would copy every image."""
    rows = rows.with_format(None)
    rows.info.features = _features(rows, columns)
    return rows


def _features(rows: Any, columns: list[str]) -> Any:
    return datasets.Features({name: _raw(one) if name in columns else one for name, one in rows.features.items()})


def _raw(feature: Any) -> Any:
    if isinstance(feature, datasets.Image):
        return datasets.Image(decode=False)
    if isinstance(feature, dict):
        return {name: _raw(one) for name, one in feature.items()}
    return replace(feature, feature=_raw(feature.feature)) if hasattr(feature, "feature") else feature


def _has_image(feature: Any) -> bool:
    if isinstance(feature, dict):
        return any(map(_has_image, feature.values()))
    return _has_image(feature.feature) if hasattr(feature, "feature") else isinstance(feature, datasets.Image)
