"""Recovers a chart's data from what a matplotlib figure draws, in the form that E2B's SDKs read.

Each reader takes one set of axes, and returns None unless they hold its type of chart.
"""

from __future__ import annotations

import contextlib
import math
from typing import Any

from cryobox_axes import captions, coordinates, datum, names_at, scales
from cryobox_json import MAX_VALUES, TooLarge, is_instance


def chart_of(figure: Any) -> dict[str, Any] | None:
    if not any(axes.has_data() or axes.artists for axes in figure.axes):
        return None
    charts = [read(axes) for axes in figure.axes]
    if len(charts) == 1:
        return charts[0]
    heading = getattr(figure, "_suptitle", None)
    return {"type": "superchart", "title": heading and heading.get_text(), "elements": charts}


def read(axes: Any) -> dict[str, Any]:
    title = axes.get_title() or axes.get_title("left") or axes.get_title("right") or None
    if not (axes.images or axes.artists or axes.name == "3d"):
        for reader in (read_boxes, read_lines, read_scatter, read_bars, read_pie):
            with contextlib.suppress(Exception):
                chart = reader(axes)
                if chart is not None:
                    return {"title": title, **chart}
    return {"type": "unknown", "title": title, "elements": []}


def name_of(artist: Any, default: str) -> str:
    """Matplotlib starts the labels that it makes up with an underscore."""
    label = str(artist.get_label() or "_")
    return default if label.startswith("_") else label


def data_lines(axes: Any) -> list[Any]:
    """Leaves out `axhline` and its like, and the empty lines that only serve a legend."""
    return [
        it for it in axes.lines if it.get_transform() == axes.transData and len(it.get_xydata())
    ]


def has_curves(axes: Any) -> bool:
    """Whether any line is more than a level or upright stroke, such as an error bar."""
    paths = (line.get_xydata() for line in data_lines(axes))
    return any(len(path) != 2 or not (path[0] == path[1]).any() for path in paths)


def all_are(artists: Any, module: str, name: str) -> bool:
    return bool(artists) and all(is_instance(it, f"matplotlib.{module}", name) for it in artists)


def series(label: str, xs: Any, ys: Any) -> dict[str, Any]:
    if len(xs) > MAX_VALUES // 3:
        raise TooLarge
    return {"label": label, "points": [[datum(x), datum(y)] for x, y in zip(xs, ys)]}


def point_chart(kind: str, axes: Any, elements: list[dict[str, Any]]) -> dict[str, Any]:
    return {"type": kind, **captions(axes.xaxis, axes.yaxis), **scales(axes), "elements": elements}


def read_lines(axes: Any) -> dict[str, Any] | None:
    if not axes.lines or axes.patches or axes.collections:
        return None
    elements = [
        series(name_of(line, f"Line {index}"), line.get_xdata(), line.get_ydata())
        for index, line in enumerate(data_lines(axes))
    ]
    return point_chart("line", axes, elements)


def read_scatter(axes: Any) -> dict[str, Any] | None:
    groups = axes.collections
    if not all_are(groups, "collections", "PathCollection") or axes.patches or has_curves(axes):
        return None
    elements = []
    for index, group in enumerate(groups):
        offsets = group.get_offsets()
        xs, ys = (offsets.filled(math.nan) if hasattr(offsets, "filled") else offsets).T
        label = name_of(group, f"Group {index}")
        elements.append(series(label, coordinates(axes.xaxis, xs), coordinates(axes.yaxis, ys)))
    return point_chart("scatter", axes, elements)


def read_bars(axes: Any) -> dict[str, Any] | None:
    groups = [it for it in axes.containers if type(it).__name__ == "BarContainer" and len(it)]
    if not groups or not all_are(axes.patches, "patches", "Rectangle"):
        return None
    error_bars = {part for it in groups if it.errorbar for part in it.errorbar.get_children()}
    if set(axes.collections) - error_bars or (not error_bars and has_curves(axes)):
        return None
    upright = getattr(groups[0], "orientation", None) != "horizontal"
    # Whichever way the bars point, x stands for the categories.
    across, along = (axes.xaxis, axes.yaxis) if upright else (axes.yaxis, axes.xaxis)
    elements = []
    for index, bars in enumerate(groups):
        group = name_of(bars, name_of(bars[0], f"Group {index}"))
        middles = [
            bar.get_x() + bar.get_width() / 2 if upright else bar.get_y() + bar.get_height() / 2
            for bar in bars
        ]
        for bar, label in zip(bars, names_at(across, middles)):
            value = float(bar.get_height() if upright else bar.get_width())
            elements.append({"label": label, "group": group, "value": value})
    return {"type": "bar", **captions(across, along), "elements": elements}


def read_pie(axes: Any) -> dict[str, Any] | None:
    wedges = [it for it in axes.patches if type(it).__name__ != "Shadow"]
    if not all_are(wedges, "patches", "Wedge") or axes.collections or has_curves(axes):
        return None
    elements = [
        {
            "label": name_of(wedge, ""),
            # Matplotlib works the angles out in single precision.
            "angle": round(abs(float(wedge.theta2) - float(wedge.theta1)), 4),
            "radius": float(wedge.r),
        }
        for wedge in wedges
    ]
    return {"type": "pie", "elements": elements}


def read_boxes(axes: Any) -> dict[str, Any] | None:
    lines = data_lines(axes)
    if all_are(axes.patches, "patches", "PathPatch"):
        outlines = [patch.get_path().vertices[:-1] for patch in axes.patches]
    else:
        # An unfilled box is a closed line, with four corners or with notches too.
        paths = (line.get_xydata() for line in lines)
        outlines = [it for it in paths if len(it) in (5, 11) and (it[0] == it[-1]).all()]
    for column, across, along in ((0, axes.xaxis, axes.yaxis), (1, axes.yaxis, axes.xaxis)):
        boxes = [measure_box(outline, lines, column) for outline in outlines]
        found = [box for box in boxes if box is not None]
        if found and len(found) == len(boxes):
            labels = names_at(across, [middle for middle, _ in found])
            elements = [{"label": label, **box} for label, (_, box) in zip(labels, found)]
            return {"type": "box_and_whisker", **captions(across, along), "elements": elements}
    return None


def measure_box(outline: Any, lines: list[Any], column: int) -> tuple[float, dict[str, Any]] | None:
    """A box's position and statistics, if `column` is the coordinate that sets boxes apart."""
    middle = (outline[:, column].min() + outline[:, column].max()) / 2
    whiskers, crossbars, marks = [], [], []
    for line in lines:
        places, values = line.get_xydata()[:, column], line.get_xydata()[:, 1 - column].tolist()
        if not math.isclose(places.mean(), middle, abs_tol=1e-9):
            continue
        if line.get_linestyle() == "None":
            marks = values
        elif len(values) == 2 and places[0] == places[1]:
            whiskers.append(values)
        elif len(values) == 2 and values[0] == values[1]:
            crossbars.append(values[0])
    if len(whiskers) != 2 or not crossbars:
        return None
    # They are drawn in this order: the whiskers, outwards; any caps; the median; the outliers.
    (first_quartile, low), (third_quartile, high) = whiskers
    return middle, {
        "min": low,
        "first_quartile": first_quartile,
        "median": crossbars[2 if len(crossbars) > 2 else 0],
        "third_quartile": third_quartile,
        "max": high,
        "outliers": [value for value in marks if not low <= value <= high],
    }
