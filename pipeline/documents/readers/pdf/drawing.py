"""What a page draws besides its text: strokes, filled shapes and pictures, in the order painted.

Tables are found by their rules, and hidden text by the paint that lies under or over it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from pypdfium2 import PdfPage, raw

from pipeline.documents.readers.pdf.geometry import (
    Box,
    Floats,
    Indices,
    Mask,
    View,
    bounds,
    corners,
    covered,
    inside,
)
from pipeline.documents.readers.pdf.native import address, outputs, results

WHITE = np.array([255.0, 255.0, 255.0])
SAME_COLOUR = 6  # of 255, in each channel

_EVERYWHERE = np.array([-np.inf, -np.inf, np.inf, np.inf])
# A map or a scatter plot has far more of these than any table, and would take long to compare.
_MOST_POINTS = 40_000
_MOST_PAINTS = 1_500
_LEVEL = 0.6  # points by which the ends of a rule may differ
_THICKEST_RULE = 3.5
_DASH_GAP = 3.5


@dataclass(slots=True)
class Objects:
    """A page's objects, with those inside its forms. Boxes are in the file's coordinates."""

    addresses: Indices
    kinds: Indices
    placings: Floats  # the matrix from each one's form to the page
    clips: Floats  # the box outside which it is not painted
    is_in_layer: Mask  # which a viewer may leave out

    @classmethod
    def of(cls, page: PdfPage) -> Objects:
        handle = address(page.raw)
        numbers = np.arange(raw.FPDFPage_CountObjects(page))
        addresses = results(raw.FPDFPage_GetObject, handle, numbers)
        runs = list(_flattened(addresses, np.eye(3), _EVERYWHERE, False))
        return cls(
            *(np.concatenate([getattr(run, name) for run in runs]) for name in cls.__slots__)
        )

    def __getitem__(self, run: slice) -> Objects:
        return Objects(*(getattr(self, name)[run] for name in self.__slots__))

    def boxes(self, chosen: Indices) -> Floats:
        boxes = outputs(raw.FPDFPageObj_GetBounds, self.addresses[chosen])
        return _placed_boxes(boxes, self.placings[chosen])


def _flattened(
    addresses: Indices, placing: Floats, clip: Floats, is_in_layer: bool
) -> Iterator[Objects]:
    kinds = results(raw.FPDFPageObj_GetType, addresses)
    placings = np.broadcast_to(placing, (len(addresses), 3, 3))
    clips = _cut(_clips(addresses, placing), clip)
    layered = _in_layers(addresses) | is_in_layer
    objects = Objects(addresses, kinds, placings, clips, layered)
    start = 0
    for at in np.flatnonzero(kinds == raw.FPDF_PAGEOBJ_FORM).tolist():
        yield objects[start:at]
        form = addresses[at : at + 1]
        count = results(raw.FPDFFormObj_CountObjects, form)[0]
        inner = results(raw.FPDFFormObj_GetObject, int(form[0]), np.arange(count))
        yield from _flattened(inner, _matrices(form)[0] @ placing, clips[at], layered[at])
        start = at + 1
    yield objects[start:]


def _clips(addresses: Indices, placing: Floats) -> Floats:
    """The box around each object's clipping paths."""
    clips = np.tile(_EVERYWHERE, (len(addresses), 1))
    handles = results(raw.FPDFPageObj_GetClipPath, addresses)
    owners, paths = _numbered(results(raw.FPDFClipPath_CountPaths, handles))
    if not len(owners):
        return clips
    counts = results(raw.FPDFClipPath_CountPathSegments, handles[owners], paths)
    is_rectangle = (counts == 4) | (counts == 5)
    owners = owners[is_rectangle]
    paths = paths[is_rectangle]
    segments = results(
        raw.FPDFClipPath_GetPathSegment,
        np.repeat(handles[owners], 4),
        np.repeat(paths, 4),
        np.tile(np.arange(4), len(paths)),
    )
    points = outputs(raw.FPDFPathSegment_GetPoint, segments).reshape(-1, 4, 2)
    boxes = bounds(points @ placing[:2, :2] + placing[2, :2])
    np.maximum.at(clips[:, :2], owners, boxes[:, :2])
    np.minimum.at(clips[:, 2:], owners, boxes[:, 2:])
    return clips


def _in_layers(addresses: Indices) -> Mask:
    owners, numbers = _numbered(results(raw.FPDFPageObj_CountMarks, addresses))
    marks = results(raw.FPDFPageObj_GetMark, addresses[owners], numbers)
    names = np.zeros(len(marks), np.uint64)  # room for three letters of UTF-16, and their end
    lengths = np.zeros(1, np.uint64)
    places = names.ctypes.data + names.itemsize * np.arange(len(marks))
    results(raw.FPDFPageObjMark_GetName, marks, places, names.itemsize, lengths.ctypes.data)
    is_layer = names == int.from_bytes("OC".encode("utf-16-le"), "little")
    return np.bincount(owners[is_layer], minlength=len(addresses)) > 0


@dataclass(slots=True)
class Drawing:
    """Each paint is a filled shape or a picture. Boxes are as the page's text is read."""

    paints: Floats
    colours: Floats  # NaN for a picture, a gradient or a translucent shape
    orders: Indices  # among the page's objects
    is_picture: Mask
    level: list[Box]  # the rules that run across
    upright: list[Box]

    @classmethod
    def of(cls, objects: Objects, view: View) -> Drawing:
        is_drawn = objects.kinds > raw.FPDF_PAGEOBJ_TEXT
        if not is_drawn.any():
            return cls.blank()
        strokes, shapes, fillers, is_rectangle = _paths(objects, view)
        sides = shapes[:, 2:] - shapes[:, :2]
        is_rule = is_rectangle & (sides.min(axis=1) <= _THICKEST_RULE)
        pictures = np.flatnonzero(objects.kinds > raw.FPDF_PAGEOBJ_PATH)

        orders = np.concatenate([fillers[~is_rule], pictures])
        paints = np.vstack([shapes[~is_rule], view.boxes(objects.boxes(pictures))])
        clips = np.nan_to_num(objects.clips[orders], posinf=1e6, neginf=-1e6)
        paints = _cut(paints, view.boxes(clips))
        is_shade = np.concatenate([is_rectangle[~is_rule], np.zeros(len(pictures), bool)])
        areas = (paints[:, 2:] - paints[:, :2]).clip(0).prod(axis=1)
        kept = np.argsort(-areas, kind="stable")[:_MOST_PAINTS]
        kept = kept[np.argsort(orders[kept], kind="stable")]
        orders = orders[kept]

        colours = outputs(raw.FPDFPageObj_GetFillColor, objects.addresses[orders])
        colours[(colours[:, 3] < 255) | (objects.kinds[orders] != raw.FPDF_PAGEOBJ_PATH)] = np.nan
        is_picture = objects.kinds[orders] == raw.FPDF_PAGEOBJ_IMAGE
        drawing = cls(paints[kept], colours[:, :3], orders, is_picture, [], [])
        lines = np.vstack([strokes, shapes[is_rule]])
        is_shade = is_shade[kept] & ~_is_inset(drawing.paints, lines)
        lines = np.vstack([lines, drawing._edges(is_shade)])
        drawing.level = _rules(lines)
        turned = _rules(lines[:, [1, 0, 3, 2]])
        drawing.upright = [Box(rule.top, rule.left, rule.bottom, rule.right) for rule in turned]
        return drawing

    @classmethod
    def blank(cls) -> Drawing:
        return cls(np.zeros((0, 4)), np.zeros((0, 3)), np.zeros(0, int), np.zeros(0, bool), [], [])

    def colours_at(self, points: Floats, before: Indices | None = None) -> Floats:
        """Of the last paint at each point, or the last before the object of that order."""
        is_under = inside(points, self.paints)
        if before is not None:
            is_under &= self.orders < before[:, None]
        topmost = (is_under * np.arange(1, len(self.paints) + 1)).max(axis=1, initial=0)
        return np.vstack([WHITE, self.colours])[topmost]

    def _edges(self, is_shade: Mask) -> Floats:
        """The sides of shaded rectangles that show, since the colour changes across them."""
        shades = self.paints[is_shade]
        edges = shades[:, [0, 1, 2, 1, 0, 3, 2, 3, 0, 1, 0, 3, 2, 1, 2, 3]].reshape(-1, 4)
        across = np.tile([[0, 0.4], [0, 0.4], [0.4, 0], [0.4, 0]], (len(shades), 1))
        middles = (edges[:, :2] + edges[:, 2:]) / 2
        change = np.abs(self.colours_at(middles + across) - self.colours_at(middles - across))
        return edges[~(change.max(axis=1) <= SAME_COLOUR)]


def _paths(objects: Objects, view: View) -> tuple[Floats, Floats, Indices, Mask]:
    """The box of each straight stroke. Then of each filled shape, with its object's order and
    whether it is a rectangle."""
    orders = np.flatnonzero(objects.kinds == raw.FPDF_PAGEOBJ_PATH)
    counts = results(raw.FPDFPath_CountSegments, objects.addresses[orders])
    simplest = np.argsort(counts, kind="stable")
    kept = np.sort(simplest[np.cumsum(counts[simplest]) <= _MOST_POINTS])
    orders = orders[kept]
    paths = objects.addresses[orders]
    owners, numbers = _numbered(counts[kept])
    if not len(owners):
        return np.zeros((0, 4)), np.zeros((0, 4)), owners, np.zeros(0, bool)

    segments = results(raw.FPDFPath_GetPathSegment, paths[owners], numbers)
    kinds = results(raw.FPDFPathSegment_GetType, segments)
    matrices = (_matrices(paths) @ objects.placings[orders])[owners]
    points = outputs(raw.FPDFPathSegment_GetPoint, segments)
    points = view.points(_placed(points[:, None], matrices)[:, 0])
    is_filled, is_stroked = outputs(raw.FPDFPath_GetDrawMode, paths).T > 0

    previous = np.roll(points, 1, axis=0)
    is_start = (kinds == raw.FPDF_SEGMENT_MOVETO) | (numbers == 0)
    is_square = np.abs(points - previous).min(axis=1) <= _LEVEL
    is_straight = ~is_start & is_square & (kinds == raw.FPDF_SEGMENT_LINETO)
    steps = np.hstack([np.minimum(points, previous), np.maximum(points, previous)])

    starts = np.flatnonzero(is_start)
    shapes = np.hstack([np.minimum.reduceat(points, starts), np.maximum.reduceat(points, starts)])
    is_rectangle = np.logical_and.reduceat(is_straight | is_start, starts)
    filled = is_filled[owners[starts]]
    strokes = steps[is_straight & is_stroked[owners]]
    return strokes, shapes[filled], orders[owners[starts[filled]]], is_rectangle[filled]


def _is_inset(shades: Floats, lines: Floats) -> Mask:
    """Whether a shade stops just short of the rules on both sides. It then marks no cell."""
    walls = lines[lines[:, 3] - lines[:, 1] > lines[:, 2] - lines[:, 0]][:_MOST_PAINTS]
    middles = (shades[:, 1:2] + shades[:, 3:]) / 2
    is_beside = (walls[:, 1] < middles) & (middles < walls[:, 3])
    margins = np.stack([shades[:, :1] - walls[:, 2], walls[:, 0] - shades[:, 2:3]])
    is_near = is_beside & (margins > 2) & (margins < 8)
    return is_near[0].any(axis=1) & is_near[1].any(axis=1)


def _rules(lines: Floats) -> list[Box]:
    """The lines that run across, each whole, though it be dashed, double or drawn cell by cell."""
    lines = lines[lines[:, 2] - lines[:, 0] >= lines[:, 3] - lines[:, 1]]
    heights = (lines[:, 1] + lines[:, 3]) / 2
    levels: list[tuple[float, list[tuple[float, float]]]] = []
    for y, left, right in sorted(np.column_stack([heights, lines[:, [0, 2]]]).tolist()):
        if not levels or y - levels[-1][0] > 2 * _LEVEL:
            levels.append((y, []))
        levels[-1][1].append((left, right))
    return [
        Box(left, y, right, y)
        for y, pieces in levels
        for left, right in covered(pieces, _DASH_GAP)
        if right - left > _DASH_GAP / 2
    ]


def _numbered(counts: Indices) -> tuple[Indices, Indices]:
    """For things that have so many parts each: every part's owner, and its number there."""
    counts = np.maximum(counts, 0)
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


def _matrices(addresses: Indices) -> Floats:
    matrices = np.tile(np.eye(3), (len(addresses), 1, 1))
    matrices[:, :, :2] = outputs(raw.FPDFPageObj_GetMatrix, addresses).reshape(-1, 3, 2)
    return matrices


def _placed(points: Floats, matrices: Floats) -> Floats:
    return points @ matrices[:, :2, :2] + matrices[:, 2:, :2]


def _placed_boxes(boxes: Floats, matrices: Floats) -> Floats:
    return bounds(_placed(corners(boxes), matrices))


def _cut(boxes: Floats, clips: Floats) -> Floats:
    least = np.maximum(boxes[:, :2], clips[..., :2])
    most = np.minimum(boxes[:, 2:], clips[..., 2:])
    return np.hstack([least, most])
