"""What the explorers share: controls above a line of text and some pictures."""

import base64
import html
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import ipywidgets  # type: ignore[import-untyped]

from meshsim.errors import MeshsimError
from meshsim.viz.canvas import nothing_to_draw
from meshsim.viz.explore.rendering import as_one_picture, rendered
from meshsim_kernels.garbage import collector_paused


class View(NamedTuple):
    """What an explorer shows for one choice. The pictures are PNG files."""

    text: str
    pictures: Sequence[bytes]


class Explorer(ipywidgets.VBox):  # type: ignore[misc]
    """A widget that is drawn again whenever one of its controls changes.

    Attributes:
        controls: By name, ipywidgets whose `value` can be read and set.
        text: What the choice comes to, or else why it is invalid.
        pictures: The plots, as the contents of PNG files. An invalid choice has none.
    """

    def __init__(self, rows: Sequence[Mapping[str, Any]], side_by_side: bool = False) -> None:
        self.controls = {name: control for row in rows for name, control in row.items()}
        self.text = ""
        self.pictures: Sequence[bytes] = ()
        self._message = ipywidgets.HTML()
        self._gallery = ipywidgets.Box(
            layout={"flex_flow": "row" if side_by_side else "column", "align_items": "flex-start"}
        )
        self._side_by_side = side_by_side
        self._images: list[Any] = []
        super().__init__(
            [*(_wrapping_row(row.values()) for row in rows), self._message, self._gallery]
        )
        self._redraw()
        for control in self.controls.values():
            control.observe(self._redraw, "value")

    def _view(self) -> View:
        """What to show for the controls as they are. A MeshsimError becomes the text."""
        raise NotImplementedError

    @collector_paused()  # a full collection would hold the picture up
    def _redraw(self, _change: object = None) -> None:
        try:
            self.text, self.pictures = self._view()
            style = ""
        except MeshsimError as error:
            self.text, self.pictures = f"{type(error).__name__}: {error}", ()
            style = "color: var(--jp-error-color1, #D32F2F)"
        self._message.value = (
            f'<div role="status" style="line-height: 1.4; {style}">{html.escape(self.text)}</div>'
        )
        # Images are reused, since the browser keeps every widget that was ever made.
        while len(self._images) < len(self.pictures):
            self._images.append(ipywidgets.Image(layout={"max_width": "100%", "min_width": "0"}))
        for image, picture in zip(self._images, self.pictures, strict=False):
            image.value = picture
        self._gallery.children = self._images[: len(self.pictures)]

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        pictures = self.pictures or [rendered(lambda: nothing_to_draw(None, self.text))]
        still = base64.b64encode(as_one_picture(pictures, self._side_by_side)).decode()
        return {**super()._repr_mimebundle_(**options), "image/png": still, "text/plain": self.text}

    def __repr__(self) -> str:
        return f"<Explorer: {self.text}>"


def _wrapping_row(widgets: Iterable[Any]) -> Any:
    return ipywidgets.Box(list(widgets), layout={"flex_flow": "wrap", "align_items": "center"})


def dropdown(label: str, options: Sequence[tuple[str, object]], value: object, width: str) -> Any:
    """A list to choose from. Each option is its wording and its value."""
    return ipywidgets.Dropdown(
        description=label,
        options=options,
        value=value,
        layout={"width": width, "max_width": "98%"},
        style={"description_width": "7.5em"},
    )


def slider(label: str, options: Sequence[tuple[str, object]], value: object) -> Any:
    """The same along a line. It changes when it is let go, so that redraws do not queue up."""
    return ipywidgets.SelectionSlider(
        description=label, options=options, value=value, continuous_update=False
    )


def counter(label: str) -> Any:
    """A slider of whole numbers from 0 to its `max`."""
    return ipywidgets.IntSlider(description=label, continuous_update=False)
