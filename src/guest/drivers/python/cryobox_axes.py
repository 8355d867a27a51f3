"""Reads one axis of a matplotlib chart: its label, unit, scale and ticks."""

from __future__ import annotations

import re
import sys
from typing import Any

from cryobox_json import is_instance

# As in "Time (s)" and "Time [s]", but not "sin(x)".
UNIT = r"(?<=\s)\(([^)]*)\)|\[([^\]]*)\]"


def captions(x_axis: Any, y_axis: Any) -> dict[str, Any]:
    fields = {}
    for name, axis in (("x", x_axis), ("y", y_axis)):
        label = axis.get_label_text()
        unit = re.search(UNIT, label)
        fields[f"{name}_label"] = label or None
        fields[f"{name}_unit"] = (unit.group(1) or unit.group(2)) if unit else None
    return fields


def scales(axes: Any) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        fields[f"{name}_scale"] = scale(axis)
        fields[f"{name}_ticks"] = coordinates(axis, axis.get_majorticklocs())
        fields[f"{name}_tick_labels"] = tick_labels(axis)
    return fields


def converter(axis: Any) -> str:
    """The name of the class that turns the axis's data into numbers."""
    found = axis.get_converter() if hasattr(axis, "get_converter") else axis.converter
    return type(found).__name__


def scale(axis: Any) -> str:
    name = converter(axis)
    if "Date" in name or "Period" in name:
        return "datetime"
    if "Category" in name or (
        has_chosen_ticks(axis) and not all(map(is_number, tick_labels(axis)))
    ):
        return "categorical" if axis.get_scale() == "linear" else str(axis.get_scale())
    return str(axis.get_scale())


def has_chosen_ticks(axis: Any) -> bool:
    return type(axis.get_major_locator()).__name__ in ("FixedLocator", "StrCategoryLocator")


def is_number(label: str) -> bool:
    return not label or bool(re.fullmatch(r"[-+\u2212]?[\d.,]+(e[-+\u2212]?\d+)?%?", label))


def tick_labels(axis: Any) -> list[str]:
    # From the formatter, since an axis that shares its ticks hides its own labels.
    formatter, ticks = axis.get_major_formatter(), axis.get_majorticklocs()
    formatter.set_locs(ticks)
    return [str(formatter(tick, index)) for index, tick in enumerate(ticks)]


def coordinates(axis: Any, positions: Any) -> list[Any]:
    """Positions along the axis, as numbers or as ISO dates."""
    name = converter(axis)
    if "Period" in name:
        period = sys.modules["pandas"].Period
        return [datum(period(ordinal=int(each), freq=axis.freq)) for each in positions]
    if "Date" in name:
        to_date = sys.modules["matplotlib.dates"].num2date
        return [to_date(each).isoformat() if each == each else None for each in positions]
    return [float(each) for each in positions]


def datum(value: Any) -> float | str | None:
    """A value as the user gave it to be plotted."""
    if isinstance(value, float):
        return value
    if isinstance(value, str):
        return str(value)
    if value is None or value is sys.modules["numpy"].ma.masked:
        return None
    if is_instance(value, "numpy", "datetime64"):
        return str(value.astype("datetime64[s]"))
    if is_instance(value, "pandas", "Period"):
        value = value.to_timestamp()
    try:
        return str(value.isoformat()) if hasattr(value, "isoformat") else float(value)
    except (TypeError, ValueError):
        return str(value)


def names_at(axis: Any, positions: list[float]) -> list[str]:
    """What the axis calls the bars or boxes at these positions."""
    ticks = list(zip(axis.get_majorticklocs(), tick_labels(axis)))
    if ticks and has_chosen_ticks(axis):
        nearest = abs(sys.modules["numpy"].subtract.outer(positions, axis.get_majorticklocs()))
        return [ticks[index][1] for index in nearest.argmin(axis=1)]
    return [it if isinstance(it, str) else f"{it:.12g}" for it in coordinates(axis, positions)]
