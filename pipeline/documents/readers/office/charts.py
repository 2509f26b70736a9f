"""A chart as its title and tables of its figures, from the copy of them that it keeps.

Waterfalls, treemaps and the other kinds that came with Office 2016 have a vocabulary of their own.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from pipeline.documents.readers.office.drawings import text_within
from pipeline.documents.readers.office.numbers import number_text
from pipeline.documents.readers.office.package import NAMESPACES, Element, Member, is_true, tag

_NO_FIGURES = "a chart's figures are left out, since the file has no copy of them"

_Points = dict[int, str]  # by their index, since a gap in the figures has no point


class Chart(NamedTuple):
    title: str
    tables: list[list[list[str]]]
    notes: str  # from text boxes that are drawn on it
    omissions: list[str]


class _Axis(NamedTuple):
    title: str = ""
    number_format: str = ""


class _Column(NamedTuple):
    heading: str
    points: _Points


class _Series(NamedTuple):
    labels: list[_Column]  # the categories from the outermost level in, or the values of x
    figures: list[_Column]


def read_chart(member: Member | None) -> Chart:
    if member is None:
        return Chart("", [], "", [_NO_FIGURES])
    root = member.xml
    series = _newer_series(root) if root.tag == tag("cx:chartSpace") else _series(root)
    tables = []
    for labels, alike in groupby(series, key=lambda each: each.labels):
        figures = [column for each in alike for column in each.figures]
        if any(column.points for column in figures):
            tables.append(_table([*labels, *figures]))
    shapes = member.related("chartUserShapes")
    notes = text_within(shapes.xml) if shapes else ""
    references = root.iterfind("c:chart/c:plotArea/*/c:ser/*/c:numRef", NAMESPACES)
    is_whole = tables and all(each.find("{*}numCache") is not None for each in references)
    omissions = [] if is_whole else [_NO_FIGURES]
    return Chart(_name(root.find("{*}chart/{*}title")), tables, notes, omissions)


def _table(columns: list[_Column]) -> list[list[str]]:
    indexes = sorted({index for column in columns for index in column.points})
    rows = [[column.points.get(index, "") for column in columns] for index in indexes]
    header = [column.heading for column in columns]
    if not any(header):  # or the first figures would be taken for the header
        header[-1] = "Value"
    return [header, *rows]


def _series(root: Element) -> Iterator[_Series]:
    axes = {
        _value(axis, "axId"): _axis(axis)
        for axis in root.iterfind("c:chart/c:plotArea/*[c:scaling]", NAMESPACES)
    }
    categories = [_Column("", {})]
    for plot in root.iterfind("c:chart/c:plotArea/*[c:ser]", NAMESPACES):
        own_axes = (axes.get(axis.get("val"), _Axis()) for axis in plot.iterfind("{*}axId"))
        x_axis = next(own_axes, _Axis())
        y_axis = next(own_axes, _Axis())
        # All the series of a plot are drawn over the categories of its first.
        if levels := _levels(plot.find("{*}ser/{*}cat"), x_axis.number_format):
            categories = _labels(x_axis.title or categories[-1].heading, levels)
        for series in sorted(plot.iterfind("{*}ser"), key=lambda s: int(_value(s, "order") or 0)):
            x_values = _levels(series.find("{*}xVal"), x_axis.number_format)
            labels = _labels(x_axis.title, x_values) if x_values else categories
            yield _Series(labels, _figures(series, y_axis.title))


def _axis(axis: Element) -> _Axis:
    formats = (each.get("formatCode", "") for each in axis.iterfind("{*}numFmt"))
    return _Axis(_name(axis.find("{*}title")), next(formats, ""))


def _figures(series: Element, axis_title: str) -> list[_Column]:
    name = _name(series.find("{*}tx"))
    values = _levels(series.find("{*}val")) or _levels(series.find("{*}yVal")) or [{}]
    columns = [_Column(_heading(name, axis_title), values[0])]
    for sizes in _levels(series.find("{*}bubbleSize")):
        columns.append(_Column(_heading(name, "size"), sizes))
    if labels := _point_labels(series):
        columns.append(_Column(_heading(name, "label"), labels))
    return columns


def _point_labels(series: Element) -> _Points:
    """Gives the labels that come from cells or were typed. A field only repeats a figure."""
    labels = {}
    for cells in series.iter("{*}dlblRangeCache"):
        labels.update(_points(cells))
    for label in series.iterfind("{*}dLbls/{*}dLbl"):
        if label.find(".//{*}fld") is None and (text := _name(label.find("{*}tx"))):
            labels[int(_value(label, "idx") or 0)] = text
    return labels


def _newer_series(root: Element) -> Iterator[_Series]:
    data = {each.get("id"): each for each in root.iter(tag("cx:data"))}
    for series in root.iter(tag("cx:series")):
        source = data.get(_value(series, "dataId"))
        if source is not None and not is_true(series.get("hidden")):
            name = _name(series.find("{*}tx"))
            figures = [_Column(name, points) for points in _levels(source.find("{*}numDim"))]
            yield _Series(_labels("", _levels(source.find("{*}strDim")) or [{}]), figures)


def _labels(heading: str, levels: list[_Points]) -> list[_Column]:
    """An outer category is saved only where it starts, and is repeated as a merged cell is."""
    innermost, *outer = levels
    columns = [_Column(heading, innermost)]
    for starts in outer:
        points = {}
        label = ""
        for index in sorted(innermost | starts):
            label = starts.get(index, label)
            points[index] = label
        columns.insert(0, _Column("", points))
    return columns


def _levels(source: Element | None, axis_format: str = "") -> list[_Points]:
    if source is None:
        return []
    return [_points(level, axis_format) for level in source.iterfind(".//*[{*}pt]")]


def _points(level: Element, axis_format: str = "") -> _Points:
    is_numbers = level.tag in (tag("c:numCache"), tag("c:numLit"))
    is_numbers |= level.getparent().tag == tag("cx:numDim")
    number_format = level.findtext("{*}formatCode") or level.get("formatCode", "General")
    if number_format == "General":
        number_format = axis_format  # which may be all that says that these are dates
    from_1904 = is_true(_value(level.getroottree().getroot(), "date1904"))
    points: _Points = {}
    for point in level.iterfind("{*}pt"):
        text = "".join(point.itertext()).strip()
        if is_numbers:
            text = number_text(text, point.get("formatCode", number_format), from_1904)
        points[int(point.get("idx", len(points)))] = text
    return points


def _heading(name: str, detail: str) -> str:
    if name and detail and name != detail:
        return f"{name} ({detail})"
    return name or detail


def _name(element: Element | None) -> str:
    """A title or a series' name is either typed or taken from cells."""
    if element is None:
        return ""
    from_cells = " ".join(value.text or "" for value in element.iter("{*}v"))
    return from_cells or text_within(element)


def _value(element: Element, name: str) -> str | None:
    child = element.find(f"{{*}}{name}")
    return None if child is None else child.get("val", "1")
