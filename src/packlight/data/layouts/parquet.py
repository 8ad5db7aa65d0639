"""Parquet files, as pandas and Hugging Face write them. Images inside them are extracted into the cache."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from packlight.data.layouts.extracted import Extracted
from packlight.images.decoding import FORMATS

_BATCH = 64


def read_parquet(file: Path) -> tuple[dict[str, list[Any]], list[str]]:
    """Return the values of each column, and the names of the columns whose images became files."""
    with pq.ParquetFile(file) as parquet:
        schema = parquet.schema_arrow
        embedded = [field.name for field in schema if _holds_images(parquet, field)]
        plain = [field.name for field in schema if field.name not in embedded and not _is_bulky(field.type)]
        columns = parquet.read(plain).to_pydict()
        for name in (field.name for field in schema if field.name in columns and _is_image_cell(field.type)):
            columns[name] = [cell and cell.get("path") for cell in columns[name]]
        info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
        for name, feature in info.get("features", {}).items():
            if name in columns and isinstance(feature, dict) and feature.get("names"):
                classes = dict(enumerate(feature["names"])) | {-1: None}  # A hidden label is -1.
                columns[name] = [classes.get(number, number) for number in columns[name]]
        return (_extracted(file, parquet, embedded) if embedded else {}) | columns, embedded


def _is_bulky(kind: pa.DataType) -> bool:
    """Whether it holds bytes or floats by the list, as embeddings do."""
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return _is_bytes(kind) or (is_list and pa.types.is_floating(kind.value_type))


def _is_bytes(kind: pa.DataType) -> bool:
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind)


def _is_image_cell(kind: pa.DataType) -> bool:
    """Whether it is Hugging Face's pair of `bytes` and `path`, either of which may be missing."""
    return pa.types.is_struct(kind) and "bytes" in [field.name for field in kind]


def _holds_images(parquet: pq.ParquetFile, field: pa.Field) -> bool:
    if _is_image_cell(field.type):
        return any(_contents(parquet, [field.name]))
    if not _is_bytes(field.type):
        return False
    try:
        Image.open(io.BytesIO(next(_contents(parquet, [field.name]), ("", b""))[1]), formats=FORMATS)
    except OSError:
        return False
    return True


def _extracted(file: Path, parquet: pq.ParquetFile, columns: list[str]) -> dict[str, list[Any]]:
    """Return each row's file. A row without bytes has the path that it stores, if it has one."""
    copy, paths = Extracted(file), dict[str, list[Any]]()
    if not copy.is_whole():
        size = sum(len(content) for _, content in _contents(parquet, columns))
        copy.write(size, ((name, io.BytesIO(content)) for name, content in _contents(parquet, columns)))
    for number, column in enumerate(columns):
        stored = parquet.read([f"{column}.path"]).to_pydict().get(column)
        files = (copy.folder / _name(number, row) for row in range(parquet.metadata.num_rows))
        paths[column] = [
            (stored and not one.exists() and (stored[row] or {}).get("path")) or str(one)
            for row, one in enumerate(files)
        ]
    return paths


def _contents(parquet: pq.ParquetFile, columns: list[str]) -> Iterator[tuple[str, bytes]]:
    for number, column in enumerate(columns):
        batches = parquet.iter_batches(_BATCH, columns=[column])
        for row, cell in enumerate(cell for batch in batches for cell in batch[0].to_pylist()):
            if content := cell["bytes"] if isinstance(cell, dict) else cell:
                yield _name(number, row), content


def _name(column: int, row: int) -> str:
    return f"image-{column + 1}-of-row-{row + 1:08}"
