"""A Parquet or JSONL file with a row for each sample. Memory holds only a few batches of it at a time."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from samestep.errors import UserError

SUFFIXES = (".parquet", ".jsonl")
GROUP_BYTES, GROUP_BATCHES = 2**23, 256  # either ends a Parquet row group

Write = Callable[[list[dict[str, Any]]], None]  # takes a batch's rows


@contextmanager
def writing_rows(path: Path) -> Iterator[Write]:
    with (_parquet if path.suffix == ".parquet" else _jsonl)(path) as write:
        yield write


@contextmanager
def _jsonl(path: Path) -> Iterator[Write]:
    encode = json.JSONEncoder(ensure_ascii=False, default=Tensor.tolist).encode
    # Half of a surrogate pair, which a decoder may leave, becomes JSON's own escape.
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        yield lambda rows: file.writelines(encode(row) + "\n" for row in rows)


@contextmanager
def _parquet(path: Path) -> Iterator[Write]:
    """The columns' types are known only at the end: the first images may have no box. So the groups wait on disk."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    batches: list[pa.Table] = []
    schemas: list[pa.Schema] = []  # of the groups

    def end_group() -> None:
        group = pa.concat_tables(batches, promote_options="permissive").combine_chunks()
        with pa.ipc.new_file(f"{folder}/{len(schemas)}", group.schema) as file:
            file.write(group)
        schemas.append(group.schema)
        batches.clear()

    def write(rows: list[dict[str, Any]]) -> None:
        with _explained(pa.ArrowException):
            batches.append(
                pa.Table.from_struct_array(pa.array(apply_to_collection(rows, Tensor, _for_arrow)))
            )
            if len(batches) == GROUP_BATCHES or sum(each.nbytes for each in batches) >= GROUP_BYTES:
                end_group()

    with TemporaryDirectory(dir=path.parent) as folder:
        yield write
        with _explained(pa.ArrowException):
            if batches:
                end_group()
            empty = pa.unify_schemas(schemas, promote_options="permissive").empty_table()
            with pq.ParquetWriter(path, empty.schema) as file:
                for number in range(len(schemas)):
                    with pa.OSFile(f"{folder}/{number}") as waiting:
                        group = pa.ipc.open_file(waiting).read_all()
                    file.write_table(pa.concat_tables([empty, group], promote_options="permissive"))


def _for_arrow(tensor: Tensor) -> object:
    """With its own type of number. Arrow takes arrays of one axis only, and no bfloat16."""

    def nested(array: Any) -> object:
        return list(map(nested, array)) if array.ndim > 1 else array[()]

    return nested((tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor).numpy())


@contextmanager
def _explained(kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except (kind, OverflowError, UnicodeError) as error:
        raise UserError(
            f"Parquet cannot hold what evaluate() gives: {error}. Give each name one type, or write a .jsonl file."
        ) from error
