"""Notices that a resumed fit has other samples than its checkpoint, as after a `random_split` without a seed.

It loads no sample, since that could open files which workers would then share. It looks at the data set's
attributes that have an entry for each sample.
"""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from samestep.data.source import Source
from samestep.system.digests import digest

ROWS = 16  # that are looked at, evenly spaced

Sketch = dict[str, Any]  # "size" is a phrase. Each other entry has a digest for each of those rows


def sketch(source: Source, training: bool, pristine: bool) -> Sketch:
    """Unless the data set is `pristine`, it may have filled a cache, and only its splits count."""
    if source.is_stream:  # any other than a `Stream` is judged by the batch that it goes on with
        from samestep.streams.stream import Stream

        return _of_files(source.dataset) if isinstance(source.dataset, Stream) else {"size": "a stream"}
    size = f"{len(source.dataset)} samples" if hasattr(source.dataset, "__len__") else "samples"
    if training:
        size += f" in {len(source)} batches{source.sampler.about}"
    columns = dict(columns_of(source.dataset, "dataset", pristine))
    if isinstance(
        indices := getattr(source.sampler.foreign, "indices", None), list | np.ndarray | torch.Tensor
    ):
        columns["sampler.indices"] = indices
    return {"size": size} | {name: _some_rows(column) for name, column in columns.items() if len(column)}


def take_earlier_split(saved: Sketch, source: Source) -> bool:
    """Whether the checkpoint is from when `Stream.split` held out other records. The stream then has those again."""
    earlier = getattr(source.dataset, "as_split_earlier", None) if source.is_stream else None
    if not (earlier and source.dataset.fingerprint != saved["size"] == earlier().fingerprint):
        return False
    source.dataset.blocks = earlier().blocks
    return True


def _of_files(stream: Any) -> Sketch:
    from samestep.streams.digests import pieces

    stamps = {name: digest(file.stamp) for name, file in zip(stream.names, stream.reader.files, strict=True)}
    return {"size": stream.fingerprint, "stamps": stamps, "its text": pieces(stream.reader.files)}


def difference(saved: Sketch, now: Sketch) -> str:
    """A phrase, or nothing. Mending a few samples makes no difference."""
    if saved["size"] != now["size"]:
        return f"had {saved['size']}, and now has {now['size']}"
    for name in sorted(saved.keys() & now.keys() - {"size", "stamps"}):
        if 3 * sum(old != new for old, new in zip(saved[name], now[name], strict=False)) > len(now[name]):
            return f"has other samples than before ({name} differs)"
    return ""


def rewritten(saved: Sketch, now: Sketch) -> list[str]:
    """A stream's files that have the same size as before, and another time or tag."""
    return [
        name for name, stamp in now.get("stamps", {}).items() if saved.get("stamps", {}).get(name) != stamp
    ]


def columns_of(dataset: Any, path: str, pristine: bool) -> Iterator[tuple[str, Any]]:
    if isinstance(dataset, Subset):
        yield f"{path}.indices", dataset.indices
        yield from columns_of(dataset.dataset, f"{path}.dataset", pristine)
    elif isinstance(dataset, ConcatDataset):
        for number, part in enumerate(dataset.datasets[:ROWS]):
            yield from columns_of(part, f"{path}.datasets[{number}]", pristine)
    elif _is_column(dataset):
        if pristine:
            yield path, dataset
    else:
        for name, value in getattr(dataset, "__dict__", {}).items():
            if isinstance(value, Subset):  # a wrapper that adds a transform
                yield from columns_of(value, f"{path}.{name}", pristine)
            elif pristine and hasattr(dataset, "__len__") and "cache" not in name:
                for number, part in enumerate(value if name == "tensors" else [value]):
                    if _is_column(part) and len(part) == len(dataset):
                        yield f"{path}.{name}{f'[{number}]' if name == 'tensors' else ''}", part


def _is_column(value: Any) -> bool:
    return isinstance(value, list | tuple) or (getattr(value, "ndim", 0) > 0 and _is_in_memory(value))


def _is_in_memory(value: Any) -> bool:
    return type(value) in (np.ndarray, torch.Tensor) or hasattr(value, "iloc")


def _some_rows(column: Any) -> list[int]:
    rows = np.unique(np.linspace(0, len(column) - 1, ROWS).astype(int)).tolist()
    entries = getattr(column, "iloc", column)
    return [digest(_coarse(entries[row]), other=lambda value: type(value).__name__) for row in rows]


def _coarse(value: Any) -> Any:
    """Without what another machine may change: a file's folder, and the last digits of a float."""
    if isinstance(value, str | os.PathLike):
        return os.path.basename(value)
    if isinstance(value, float | np.floating):
        return f"{value:.1e}"
    if isinstance(value, dict):
        return _coarse(list(value.values()))
    if isinstance(value, list | tuple):
        return [_coarse(entry) for entry in value[:4]]
    if (
        getattr(value, "ndim", None) is not None
        and _is_in_memory(value)
        and not getattr(value, "is_sparse", False)
    ):
        flat = (value if torch.is_tensor(value) else np.asarray(value)).reshape(-1)
        return _coarse(flat[len(flat) // 2 :][:2].tolist())
    return value
