"""Turns Python, NumPy and pandas values into what strict JSON can hold."""

from __future__ import annotations

import binascii
import json
import math
import sys
from collections.abc import Callable
from typing import Any

# The reader refuses JSON that is nested 128 deep.
MAX_DEPTH = 100
# Bounds the time spent on a value that is unlikely to fit in a line.
MAX_VALUES = 2 << 20


class TooLarge(ValueError):
    pass


def refuse(value: object) -> str:
    raise TypeError(f"JSON has no form for {type(value).__name__}")


def base64(data: bytes) -> str:
    return binascii.b2a_base64(data, newline=False).decode()


def is_instance(value: object, module: str, name: str) -> bool:
    """Imports nothing: a class that is not loaded has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def to_json(value: object, otherwise: Callable[[Any], str] = refuse) -> Any:
    """NaN and the infinities become null, and `otherwise` gets what has no form in JSON."""
    count = 0

    def convert(item: Any, depth: int) -> Any:
        nonlocal count
        count += 1
        if count > MAX_VALUES or depth > MAX_DEPTH:
            raise TooLarge
        if item is None or isinstance(item, (str, bool)):
            return item
        if isinstance(item, float):
            return item if math.isfinite(item) else None
        if isinstance(item, int):
            return item if -(1 << 63) <= item < 1 << 64 else otherwise(item)
        if isinstance(item, dict):
            return {key(name, depth): convert(each, depth + 1) for name, each in item.items()}
        if isinstance(item, (list, tuple)):
            return [convert(each, depth + 1) for each in item]
        return convert(simplify(item, otherwise), depth + 1)

    def key(name: object, depth: int) -> str:
        plain = str(name) if isinstance(name, tuple) else convert(name, depth + 1)
        return plain if isinstance(plain, str) else json.dumps(plain)

    return convert(value, 0)


def simplify(value: Any, otherwise: Callable[[Any], str]) -> Any:
    """One step towards the built-in types."""
    if type(value).__name__ in ("NaTType", "NAType"):
        return None
    if is_instance(value, "datetime", "date") or is_instance(value, "datetime", "time"):
        return value.isoformat()
    if is_instance(value, "numpy", "ndarray") or is_instance(value, "numpy", "generic"):
        if value.size > MAX_VALUES:
            raise TooLarge
        # `tolist` would give nanoseconds as a number, and a long double as itself.
        kind = {"M": "datetime64[us]", "f": "float64"}.get(value.dtype.kind)
        plain = (value.astype(kind) if kind else value).tolist()
        return otherwise(value) if type(plain) is type(value) else plain
    if is_instance(value, "enum", "Enum"):
        return value.value
    if is_instance(value, "uuid", "UUID"):
        return str(value)
    if hasattr(type(value), "__dataclass_fields__"):
        fields = sys.modules["dataclasses"].fields(value)
        return {field.name: getattr(value, field.name) for field in fields}
    return otherwise(value)
