"""Pictures and other rich output, from IPython, matplotlib and Pillow."""

from __future__ import annotations

import binascii
import contextlib
import functools
import io
import json
import sys
from typing import Any

from cryobox_bundles import bundle_of, derived
from cryobox_cell import DOCUMENTS, MAX_TEXT, PICTURES, Cell
from cryobox_notebook import running_notebook


def publish(bundle: dict[str, Any]) -> str | None:
    """Saves the best form of a rich output. Returns its text, unless a picture says it better."""
    text: str | None = bundle.get("text/plain")
    # A table has an HTML form too, but its text is what a model reads best.
    wanted = {**PICTURES, **(DOCUMENTS if text is None or text.startswith("<") else {})}
    kind = next((kind for kind in wanted if bundle.get(kind) is not None), None)
    if kind is None or Cell.running is None:
        return text
    data = bundle[kind]
    if isinstance(data, str) and (kind in PICTURES or kind == "application/pdf"):
        data = binascii.a2b_base64(data)
    elif not isinstance(data, bytes):
        data = (data if isinstance(data, str) else json.dumps(data)).encode(errors="replace")
    Cell.running.save(kind, data)
    return None


class TextTooLong(BaseException):
    """Not an Exception, which a value's own printer might catch."""


class BoundedText(io.StringIO):
    def write(self, text: str) -> int:
        if self.tell() > MAX_TEXT:
            raise TextTooLong
        return super().write(text)


def text_formatter(parent: Any) -> Any:
    """IPython's own drops all but 1000 items of a container. This stops only at MAX_TEXT."""
    from IPython.core.formatters import PlainTextFormatter
    from IPython.lib.pretty import RepresentationPrinter

    class Formatter(PlainTextFormatter):
        def __call__(self, value: object) -> str:
            if not self.pprint:
                return repr(value)
            text = BoundedText()
            printer = RepresentationPrinter(
                text,
                max_width=self.max_width,
                max_seq_length=0,
                singleton_pprinters=self.singleton_printers,
                type_pprinters=self.type_printers,
                deferred_pprinters=self.deferred_printers,
            )
            try:
                printer.pretty(value)
                printer.flush()
            except TextTooLong:
                return f"{text.getvalue()}\n[... the rest is omitted ...]"
            return text.getvalue()

    return Formatter(parent=parent)


def add_derived_forms(formatter: Any) -> None:
    """In a notebook's cell, IPython's bundles get the forms that hold a value's data."""
    format_value = formatter.format

    def format_and_derive(value: object, include: Any = None, exclude: Any = None) -> Any:
        bundle, metadata = format_value(value, include=include, exclude=exclude)
        # The bundle is empty if the value has displayed itself.
        if bundle and running_notebook():
            for kind, form in derived(value).items():
                if kind in (include or [kind]) and kind not in (exclude or []):
                    bundle.setdefault(kind, form)
        return bundle, metadata

    formatter.format = format_and_derive


def show_figure(figure: Any, is_main: bool = False) -> None:
    """Closes the figure too, so that it is shown once."""
    try:
        if figure.axes or figure.images or figure.texts:
            png = io.BytesIO()
            figure.savefig(png, format="png", bbox_inches="tight")
            picture, notebook = {"image/png": png.getvalue()}, running_notebook()
            if notebook:
                notebook.show({"text/plain": repr(figure), **picture, **derived(figure)}, is_main)
            else:
                publish(picture)
    finally:
        if "matplotlib.pyplot" in sys.modules:
            sys.modules["matplotlib.pyplot"].close(figure)


def show_open_figures() -> None:
    pyplot = sys.modules.get("matplotlib.pyplot")
    if pyplot is not None:
        for number in pyplot.get_fignums():
            show_figure(pyplot.figure(number))


def adapt_matplotlib(module: Any) -> None:
    module.FigureManagerBase.show = lambda manager: show_figure(manager.canvas.figure)


def adapt_pillow(module: Any) -> None:
    def show(image: Any, *_: object, **__: object) -> None:
        notebook = running_notebook()
        if notebook:
            notebook.show(bundle_of(image))
        else:
            publish({"image/png": image._repr_png_()})

    module.show = show


def adapt_pillow_saving(module: Any) -> None:
    """E2B's clients expect a picture that is saved under a name to be a result too."""
    save = module.Image.save

    @functools.wraps(save)
    def save_and_show(image: Any, fp: object, *args: object, **kwargs: object) -> None:
        save(image, fp, *args, **kwargs)
        notebook = running_notebook()
        if notebook and isinstance(fp, str):
            with contextlib.suppress(Exception):
                notebook.show(bundle_of(image))

    module.Image.save = save_and_show


def adapt_pandas(module: Any) -> None:
    # Left alone, it fits tables to an 80-column terminal by leaving out columns.
    module.options.display.max_columns = 30
    module.options.display.width = 200


ADAPTERS = {
    "matplotlib.backend_bases": adapt_matplotlib,
    "PIL.Image": adapt_pillow_saving,
    "PIL.ImageShow": adapt_pillow,
    "pandas": adapt_pandas,
}
