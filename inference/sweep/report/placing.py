"""Placing the names of a plot's points, so that none can be read as another point's."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.path import Path
from matplotlib.transforms import Bbox

NAME_SIZE = 8.5
MARKER_RADIUS = 4
DIRECTIONS = ((1, 1), (1, -1), (-1, 1), (-1, -1), (1, 0), (-1, 0), (0, 1), (0, -1))
NEAR = 5
"""A name that is further than this from its point, in points, is joined to it by a line."""
CLEARLY = 2
"""A name without a line must be this many times as far from any other point as from its own."""


class Attempt(NamedTuple):
    """An attempt says how far from its point a name is tried, and what is put up with there."""

    reach: float
    may_cross_curves: bool = False
    may_be_nearer_others: bool = False


ATTEMPTS = (
    *(Attempt(reach, may_cross_curves) for may_cross_curves in (False, True) for reach in (NEAR, 16)),
    *(Attempt(30, may_cross_curves) for may_cross_curves in (False, True)),
    *(Attempt(reach, may_cross_curves=True, may_be_nearer_others=True) for reach in (16, 30, 46)),
)


class Point(NamedTuple):
    name: str
    x: float
    y: float
    colour: str


def _distance(box: Bbox, centre: np.ndarray) -> float:
    return float(np.linalg.norm(np.clip(centre, box.p0, box.p1) - centre))


class _Layout:
    """The layout knows, in pixels, where a plot's points, curves, names and joining lines are."""

    def __init__(self, axes: Axes, centres: Sequence[np.ndarray]) -> None:
        self.pixels = axes.figure.dpi / 72
        self._frame, self._centres = axes.get_window_extent(), centres
        self._radius = MARKER_RADIUS * self.pixels
        self._names: list[Bbox] = []
        self._joins: list[Path] = []
        curves = [axes.transData.transform(line.get_xydata()) for line in axes.lines if line.get_marker() != "None"]
        steps = [np.linspace(*ends, 30) for curve in curves for ends in itertools.pairwise(curve)]
        self._on_curves = np.concatenate([np.empty((0, 2)), *steps])

    def _marker(self, centre: np.ndarray) -> Bbox:
        return Bbox([centre - self._radius, centre + self._radius])

    def _is_free(self, box: Bbox, may_cross_curves: bool) -> bool:
        if not (self._frame.contains(*box.p0) and self._frame.contains(*box.p1)):
            return False
        if not may_cross_curves and box.count_contains(self._on_curves):
            return False
        if box.count_overlaps([*self._names, *map(self._marker, self._centres)]):
            return False
        return not any(join.intersects_bbox(box, filled=False) for join in self._joins)

    def take(self, box: Bbox, centre: np.ndarray, attempt: Attempt) -> bool:
        """Give the box to the name of the point at `centre`, if the name would be clear there."""
        if not self._is_free(box, attempt.may_cross_curves):
            return False
        others = [other for other in self._centres if np.linalg.norm(other - centre) > self._radius]
        nearest = min((_distance(box, other) for other in others), default=np.inf)
        if nearest < _distance(box, centre) and not attempt.may_be_nearer_others:
            return False
        if attempt.reach > NEAR:
            end = np.clip(centre, box.p0, box.p1)
            start = centre + (end - centre) * self._radius / np.linalg.norm(end - centre)
            join = Path([start, end])
            obstacles = [*self._names, *map(self._marker, others)]
            if any(join.intersects_bbox(obstacle, filled=False) for obstacle in obstacles):
                return False
            if any(join.intersects_path(other, filled=False) for other in self._joins):
                return False
            self._joins.append(join)
        elif nearest < CLEARLY * _distance(box, centre):
            return False
        self._names.append(box.padded(self.pixels))
        return True


def _write(axes: Axes, point: Point, box: Bbox, is_joined: bool) -> None:
    centre, pixels = axes.transData.transform((point.x, point.y)), axes.figure.dpi / 72
    middle = (box.p0 + box.p1) / 2
    line = None
    if is_joined:  # it ends at the nearest edge or corner of the name
        end = (np.clip(centre, box.p0, box.p1) - box.p0) / box.size
        line = {"arrowstyle": "-", "color": point.colour, "linewidth": 0.6, "relpos": tuple(end), "patchA": None}
        line |= {"shrinkA": 0, "shrinkB": MARKER_RADIUS}
    axes.annotate(
        point.name,
        (point.x, point.y),
        tuple((middle - centre) / pixels),
        textcoords="offset points",
        ha="center",
        va="center",
        color=point.colour,
        size=NAME_SIZE,
        arrowprops=line,
    )


def name_points(axes: Axes, points: Sequence[Point]) -> None:
    """Write each name at the nearest place where it is clear. A name that has no such place is left out."""
    centres = [axes.transData.transform((point.x, point.y)) for point in points]
    layout = _Layout(axes, centres)
    for point, centre in zip(points, centres, strict=True):
        probe = axes.text(point.x, point.y, point.name, size=NAME_SIZE)
        size = np.array(probe.get_window_extent().size)
        probe.remove()
        for attempt, direction in itertools.product(ATTEMPTS, np.array(DIRECTIONS)):
            corner = centre + direction * attempt.reach * layout.pixels + (direction - 1) * size / 2
            box = Bbox([corner, corner + size])
            if layout.take(box, centre, attempt):
                _write(axes, point, box, attempt.reach > NEAR)
                break
