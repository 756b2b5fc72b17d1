"""The rows of a Parquet file, which is how the Hugging Face Hub serves data sets."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardlab.errors import InputError


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1" or path.suffix.lower() == ".parquet"


def _without_nulls(value: Any) -> Any:
    """Parquet gives every tool and tool call all the fields that any of them has, as nulls."""
    if isinstance(value, dict):
        kept = [name for name in value if value[name] is not None or name in ("content", "value")]
        return {name: _without_nulls(value[name]) for name in kept}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def rows(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the rows as dicts, reading a small batch at a time."""
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            for batch in file.iter_batches(batch_size=256):
                for row in batch.to_pylist():
                    yield {name: _without_nulls(value) for name, value in row.items()}
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read as Parquet ({error}): fetch it again") from error
