"""A loader for JSON Lines files, as written by `frame.to_json("model.jsonl", orient="records", lines=True)`."""

from pathlib import Path

import polars as pl

from kensemble import KensembleError, loader


@loader(suffixes=[".jsonl", ".ndjson"])
def jsonl(path: Path) -> pl.DataFrame:
    """One JSON object on each line. Each key is a column."""
    try:
        # Infer the types from every line: a column may start with integers and continue with floats.
        return pl.read_ndjson(path.read_bytes(), infer_schema_length=None)
    except pl.exceptions.PolarsError as error:
        raise KensembleError(f"{path.name}: expected one JSON object on each line ({error})") from None
