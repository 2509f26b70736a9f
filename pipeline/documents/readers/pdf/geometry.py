"""Boxes on a page, in points from its top left corner as its text is read."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Generic, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]
Interval = tuple[float, float]


@dataclass(slots=True, eq=False)
class Box:
    left: float
    top: float
    right: float
    bottom: float

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def x(self) -> float:
        return (self.left + self.right) / 2

    @property
    def y(self) -> float:
        return (self.top + self.bottom) / 2

    def holds(self, other: Box) -> bool:
        """Whether the other's centre is in this box."""
        return self.left <= other.x <= self.right and self.top <= other.y <= self.bottom


AnyBox = TypeVar("AnyBox", bound=Box)


class Sorted(Generic[AnyBox]):
    """Boxes, by the places of their centres along one axis. A map or a chart has thousands."""

    def __init__(self, boxes: Iterable[AnyBox], axis: Literal["x", "y"]) -> None:
        self._boxes = sorted(boxes, key=attrgetter(axis))
        self._places = list(map(attrgetter(axis), self._boxes))

    def between(self, least: float, most: float) -> list[AnyBox]:
        return self._boxes[bisect_left(self._places, least) : bisect_right(self._places, most)]


def around(boxes: Sequence[Box]) -> Box:
    return Box(
        min(box.left for box in boxes),
        min(box.top for box in boxes),
        max(box.right for box in boxes),
        max(box.bottom for box in boxes),
    )


def covered(intervals: Iterable[Interval], slack: float) -> list[Interval]:
    """The intervals in order, with those less than `slack` apart joined."""
    joined: list[Interval] = []
    for start, end in sorted(intervals):
        if not joined or start - joined[-1][1] >= slack:
            joined.append((start, end))
        elif end > joined[-1][1]:
            joined[-1] = joined[-1][0], end
    return joined


def clusters(values: Iterable[float], slack: float) -> list[float]:
    """One value for each run of values that are less than `slack` apart."""
    return [(start + end) / 2 for start, end in covered(((v, v) for v in values), slack)]


def bands(boxes: Iterable[AnyBox]) -> list[list[AnyBox]]:
    """The boxes from the top, parted wherever a level line passes between them."""
    found: list[list[AnyBox]] = []
    bottom = -np.inf
    for box in sorted(boxes, key=lambda box: box.top):
        if box.top >= bottom:
            found.append([])
        found[-1].append(box)
        bottom = max(bottom, box.bottom)
    return found


@dataclass(frozen=True, slots=True)
class View:
    """A page, turned so that the text at `angle` runs from left to right."""

    page: tuple[float, float, float, float]  # left, bottom, right and top, as a PDF gives them
    angle: int  # in degrees, anticlockwise
    skew: float = 0  # more of them, where a page was scanned askew

    @property
    def size(self) -> tuple[float, float]:
        _, _, width, height = self.boxes(np.array([self.page]))[0]
        return width, height

    def points(self, points: Floats) -> Floats:
        """From the file's coordinates."""
        origin = (corners(np.array([self.page]))[0] @ self._matrix).min(axis=0)
        return points @ self._matrix - origin

    def boxes(self, boxes: Floats) -> Floats:
        return bounds(self.points(corners(boxes)))

    def unturned(self, boxes: Floats) -> Floats:
        """Back to the file's coordinates. The matrix is a reflection, and so its own inverse."""
        return bounds((corners(boxes) - self.points(np.zeros(2))) @ self._matrix)

    @property
    def _matrix(self) -> Floats:
        cos = np.cos(np.radians(self.angle + self.skew))
        sin = np.sin(np.radians(self.angle + self.skew))
        return np.array([[cos, sin], [sin, -cos]])


def corners(boxes: Floats) -> Floats:
    return boxes[:, [0, 1, 2, 1, 0, 3, 2, 3]].reshape(-1, 4, 2)


def bounds(corners: Floats) -> Floats:
    a, b, c, d = corners.transpose(1, 0, 2)
    least = np.minimum(np.minimum(a, b), np.minimum(c, d))
    most = np.maximum(np.maximum(a, b), np.maximum(c, d))
    return np.hstack([least, most])


def centres(boxes: Floats) -> Floats:
    return (boxes[:, :2] + boxes[:, 2:]) / 2


def inside(points: Floats, boxes: Floats) -> Mask:
    """A row for each point, and a column for each box."""
    x = points[:, :1]
    y = points[:, 1:]
    return (boxes[:, 0] <= x) & (x <= boxes[:, 2]) & (boxes[:, 1] <= y) & (y <= boxes[:, 3])
