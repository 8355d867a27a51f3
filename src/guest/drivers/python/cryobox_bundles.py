"""Makes MIME bundles: every form of a value, by MIME type, as Jupyter has them."""

from __future__ import annotations

import contextlib
from typing import Any

from cryobox_charts import chart_of
from cryobox_json import MAX_VALUES, is_instance, to_json

# The forms that `derived` makes, which a value does not offer itself.
DERIVED = ("application/json", "e2b/data", "e2b/chart")
METHODS = {
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
    "image/svg+xml": "_repr_svg_",
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
    "application/pdf": "_repr_pdf_",
    "application/json": "_repr_json_",
    "application/javascript": "_repr_javascript_",
}


def is_figure(value: object) -> bool:
    return is_instance(value, "matplotlib.figure", "Figure")


def derived(value: Any) -> dict[str, Any]:
    """The value's data, for a program to read. Empty if there is none, or it cannot be had."""
    with contextlib.suppress(Exception):
        if isinstance(value, (dict, list)):
            return {"application/json": to_json(value)}
        if is_instance(value, "pandas", "DataFrame") and value.size < MAX_VALUES:
            columns = {name: column.tolist() for name, column in value.items()}
            return {"e2b/data": to_json(columns, str)}
        if is_figure(value):
            chart = chart_of(value)
            return {"e2b/chart": to_json(chart)} if chart else {}
    return {}


def bundle_of(value: Any) -> dict[str, Any]:
    """Asks the value for its forms as IPython would, without needing IPython."""
    bundle = {"text/plain": repr(value), **derived(value)}
    for kind, method in METHODS.items():
        with contextlib.suppress(Exception):
            form = without_metadata(getattr(type(value), method)(value))
            if form is not None:
                bundle[kind] = form
    with contextlib.suppress(Exception):
        bundle.update(without_metadata(value._repr_mimebundle_(include=None, exclude=None)))
    return bundle


def without_metadata(form: Any) -> Any:
    return form[0] if isinstance(form, tuple) else form
