"""Convert result records to JSON data."""

import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

# Field metadata for values that serve figures and the Python API only.
EXCLUDED_FROM_JSON = {"in_json": False}


def to_json_data(value: Any) -> Any:
    """Convert dataclasses, mappings, sequences and arrays recursively. A non-finite number becomes None."""
    if is_dataclass(value):
        names = [field.name for field in fields(value) if field.metadata.get("in_json", True)]
        return {name: to_json_data(getattr(value, name)) for name in names}
    if isinstance(value, Mapping):
        return {str(key): to_json_data(item) for key, item in value.items()}
    if hasattr(value, "tolist"):  # numpy arrays and scalars, without importing numpy
        return to_json_data(value.tolist())
    if isinstance(value, list | tuple):
        return [to_json_data(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if isinstance(value, str | int | float | None) else str(value)
