"""PowerPoint files, by python-pptx: each slide's title, its shapes from the top, and its notes."""

from collections.abc import Iterable, Iterator
from itertools import zip_longest

from pptx import Presentation
from pptx.enum.shapes import PP_PLACEHOLDER
from pptx.shapes.autoshape import Shape
from pptx.shapes.base import BaseShape
from pptx.shapes.graphfrm import GraphicFrame
from pptx.shapes.group import GroupShape
from pptx.slide import Slide

from pipeline.documents import archives, markdown
from pipeline.documents.parts import Omission, Page, Part, Task

_TITLES = (PP_PLACEHOLDER.TITLE, PP_PLACEHOLDER.CENTER_TITLE, PP_PLACEHOLDER.VERTICAL_TITLE)
_LISTS = (PP_PLACEHOLDER.BODY, PP_PLACEHOLDER.OBJECT)
_RUNNING = (
    PP_PLACEHOLDER.HEADER,
    PP_PLACEHOLDER.FOOTER,
    PP_PLACEHOLDER.DATE,
    PP_PLACEHOLDER.SLIDE_NUMBER,
)


def read(task: Task) -> Iterator[Part]:
    archives.check(task.path)
    for number, slide in enumerate(Presentation(str(task.path)).slides, 1):
        if text := markdown.tidy("\n\n".join([*_blocks(slide.shapes), _notes(slide)])):
            yield Page(number, text)
        else:
            yield Omission(number, "left out, like any slide that has no text")


def _blocks(shapes: Iterable[BaseShape]) -> Iterator[str]:
    for shape in sorted(shapes, key=_reading_order):
        if isinstance(shape, GroupShape):
            yield from _blocks(shape.shapes)
        elif isinstance(shape, GraphicFrame):
            yield markdown.table(_cells(shape))
        elif isinstance(shape, Shape) and _role(shape) not in _RUNNING:
            yield _text(shape)


def _reading_order(shape: BaseShape) -> tuple[bool, int, int]:
    return _role(shape) not in _TITLES, shape.top or 0, shape.left or 0


def _role(shape: BaseShape) -> PP_PLACEHOLDER | None:
    return shape.placeholder_format.type if shape.is_placeholder else None


def _text(shape: Shape) -> str:
    lines = [(each.level, " ".join(each.text.split())) for each in shape.text_frame.paragraphs]
    lines = [(level, text) for level, text in lines if text]
    if _role(shape) in _TITLES:
        return " ".join(["#", *(text for _, text in lines)])
    if _role(shape) in _LISTS and len(lines) > 1:
        return "\n".join(f"{'  ' * level}- {text}" for level, text in lines)
    return "\n".join(text for _, text in lines)


def _cells(frame: GraphicFrame) -> list[list[str]]:
    """Of a table, or of the figures behind a chart."""
    if frame.has_table:
        return [[cell.text for cell in row.cells] for row in frame.table.rows]
    try:
        plots = list(frame.chart.plots)
        series = [each for plot in plots for each in plot.series]
        rows = zip_longest(plots[0].categories, *(each.values for each in series))
    except (ValueError, IndexError, NotImplementedError):  # not a chart that the library knows
        return []
    figures = [
        [label or "", *("" if n is None else f"{n:.15g}" for n in ns)] for label, *ns in rows
    ]
    return [["", *(each.name for each in series)], *figures]


def _notes(slide: Slide) -> str:
    frame = slide.notes_slide.notes_text_frame if slide.has_notes_slide else None
    text = frame.text.replace("\v", "\n").strip() if frame else ""
    return text and f"Notes: {text}"
