"""Sliders and menus around a picture."""

import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ipywidgets

from shardlab.errors import InputError
from shardlab.notebook.reference import PACKAGE
from shardlab.show.style import Picture, html_template

_LABEL_STYLE = {"description_width": "8.5em"}
_FLAG = r"(?<![\w-])--([a-z][\w-]*)"
_MESSAGE = html_template(
    "<p>{% for text, is_control in parts %}"
    "{% if is_control %}<b>{{ text }}</b>{% else %}{{ text }}{% endif %}{% endfor %}</p>"
)
_ERROR = html_template("<p>There is no picture for these values.</p><pre>{{ text }}</pre>")


def explorer(draw: Callable[..., Picture], **controls: Any) -> ipywidgets.VBox:
    """Show `draw(**values)`, and draw it again whenever a control moves.

    A control is a widget, a list of choices (the first is chosen), a bool, or the numbers
    `(start, low, high)` or `(start, low, high, step)` of a slider. Its keyword is its label.
    An error from `draw` is shown in place of the picture. Where an `InputError` names a flag, such
    as `--seq`, the label of the control with that keyword is shown. In the result, `controls`
    holds the widgets by keyword and `view` the picture's HTML widget.
    """
    widgets = {name: _control(name.replace("_", " "), spec) for name, spec in controls.items()}
    view = ipywidgets.HTML()

    def redraw(change: object = None) -> None:
        try:
            picture = draw(**{name: widget.value for name, widget in widgets.items()})
            view.value = picture._repr_html_()
        except InputError as error:
            view.value = _message_html(widgets, str(error))
        except Exception as error:
            if change is None:  # the cell is still running, and shows the error itself
                raise
            view.value = _error_html(error)

    for widget in widgets.values():
        widget.observe(redraw, names="value")
    redraw()
    panel = ipywidgets.Box(list(widgets.values()), layout={"flex_flow": "row wrap"})
    box = ipywidgets.VBox([panel, view])
    box.controls, box.view = widgets, view
    return box


def _error_html(error: Exception) -> str:
    """Format an error to show instead of the picture. Jupyter hides errors from callbacks."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(str(PACKAGE))]
    locations = [f"in {frame.name}:  {frame.line}" for frame in own[-3:]]
    text = "\n".join([*locations, *traceback.format_exception_only(error)])
    return _ERROR.render(text=text)


def steps(label: str, values: Sequence[float], start: float) -> ipywidgets.SelectionSlider:
    """A slider that stops only at `values`."""
    return ipywidgets.SelectionSlider(
        options=values, value=start, description=label, style=_LABEL_STYLE, continuous_update=False
    )


def powers_of_two(label: str, start: int, low: int, high: int) -> ipywidgets.SelectionSlider:
    return steps(label, [2**n for n in range(low.bit_length() - 1, high.bit_length())], start)


def _message_html(widgets: Mapping[str, ipywidgets.Widget], message: str) -> str:
    """A message for the command line as HTML, with each flag replaced by its control's label."""

    def label(flag: str) -> tuple[str, bool]:
        widget = widgets.get(flag.replace("-", "_"))
        return (flag.replace("-", " "), False) if widget is None else (widget.description, True)

    message = re.sub(rf"\b(?:use|try) {_FLAG} (?=\d)", r"set --\1 to ", message)
    parts = enumerate(re.split(_FLAG, message))  # flags are at the odd indices
    return _MESSAGE.render(parts=[label(text) if i % 2 else (text, False) for i, text in parts])


def _control(label: str, spec: Any) -> ipywidgets.Widget:
    if isinstance(spec, ipywidgets.Widget):
        return spec
    look = {"description": label, "style": _LABEL_STYLE}
    if isinstance(spec, bool):
        return ipywidgets.Checkbox(value=spec, **look)
    if isinstance(spec, list):
        return ipywidgets.Dropdown(options=spec, **look)
    start, low, high, *step = spec
    is_integer = all(isinstance(number, int) for number in spec)
    slider = ipywidgets.IntSlider if is_integer else ipywidgets.FloatSlider
    size = step[0] if step else 1 if is_integer else (high - low) / 100
    return slider(value=start, min=low, max=high, step=size, continuous_update=False, **look)
