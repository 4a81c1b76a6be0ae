"""Placing the names of a plot's points, so that none can be read as another point's."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

NAME_SIZE = 8.5
MARKER_RADIUS = 4
DIRECTIONS = np.array([(1, 1), (1, -1), (-1, 1), (-1, -1), (1, 0), (-1, 0), (0, 1), (0, -1)])
REACHES = (5, 16, 30, 46)
"""The distances from its point, in points, at which a name is tried. Beyond the first, a line joins the two."""
CLEARLY = 2
"""A name without a line must be this many times as far from any other point as from its own."""
ACROSS_A_CURVE, NEARER_ANOTHER, UNCLEAR = 12, 40, 1000
"""What each fault of a place counts for, as a distance in points."""
COVERING = 3
"""Where no place is clear, covering something or leaving the plot is this many times as bad as other faults."""


class Point(NamedTuple):
    name: str
    x: float
    y: float
    colour: str


def _squares(centres: np.ndarray, radius: float) -> np.ndarray:
    """Return a box around each centre. Here a box is its lower and its upper corner, in points."""
    return np.stack([centres - radius, centres + radius], axis=-2)


def _touched(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return which of `others` any of the boxes overlaps."""
    before, after = boxes[:, None, 0] < others[:, 1], boxes[:, None, 1] > others[:, 0]
    return np.asarray((before[..., 0] & before[..., 1] & after[..., 0] & after[..., 1]).any(0))


class _Layout:
    """The layout knows where a plot's points, curves, names and joining lines are. A line is a row of small boxes."""

    def __init__(self, axes: Axes, points: Sequence[Point]) -> None:
        self._axes, self._pixels = axes, axes.figure.dpi / 72
        self._frame = axes.get_window_extent().get_points() / self._pixels
        self._centres = self._placed([(point.x, point.y) for point in points])
        lines = [line for line in axes.lines if line.get_gid() == "curve"]
        curves = [line.get_transform().transform(line.get_xydata()) / self._pixels for line in lines]
        steps = [np.linspace(*ends, 30) for curve in curves for ends in itertools.pairwise(curve)]
        self._curves = _squares(np.concatenate([np.empty((0, 2)), *steps]), 0)
        self._taken = np.empty((0, 2, 2))

    def _placed(self, data: object) -> np.ndarray:
        return np.asarray(self._axes.transData.transform(np.reshape(np.asarray(data), (-1, 2)))) / self._pixels

    def _places(self, centre: np.ndarray, size: np.ndarray) -> list[tuple[float, np.ndarray, np.ndarray]]:
        """Return each place for a name of that size, as how bad it is, its box, and its joining line."""
        others = self._centres[np.linalg.norm(self._centres - centre, axis=1) > MARKER_RADIUS]
        around, places = np.array([[centre - size - REACHES[-1], centre + size + REACHES[-1]]]), []
        obstacles = np.concatenate([self._taken, _squares(others, MARKER_RADIUS)])
        obstacles, curves = (boxes[_touched(around, boxes)] for boxes in (obstacles, self._curves))
        for reach, direction in itertools.product(REACHES, DIRECTIONS):
            corner = centre + direction * reach + (direction - 1) * size / 2
            box, is_joined = np.stack([corner, corner + size]), reach > REACHES[0]
            line = _squares(centre + np.arange(MARKER_RADIUS, reach * is_joined, 1.5)[:, None] * direction, 0.8)
            nearest = np.linalg.norm(np.clip(others, *box) - others, axis=1).min(initial=np.inf)
            lead = nearest / np.linalg.norm(direction * reach)
            faults = COVERING * _touched(box[None], obstacles).any() + _touched(line, obstacles).any()
            faults += COVERING * (np.clip(box, *self._frame) != box).any() + (lead < CLEARLY and not is_joined)
            flaws = ACROSS_A_CURVE * _touched(box[None], curves).any() + NEARER_ANOTHER * (lead < 1)
            places.append((reach + flaws + UNCLEAR * faults, box, line))
            if places[-1][0] == reach:  # it has no fault, and the places that remain are no nearer
                break
        return places

    def write(self, point: Point, anywhere: bool = False) -> bool:
        """Write the point's name at the best place, if that is clear or `anywhere` will do. Return whether it did."""
        (centre,) = self._placed((point.x, point.y))
        probe = self._axes.text(point.x, point.y, point.name, size=NAME_SIZE)
        size = np.array(probe.get_window_extent().size) / self._pixels
        probe.remove()
        badness, box, line = min(self._places(centre, size), key=lambda place: place[0])
        if badness >= UNCLEAR and not anywhere:
            return False
        self._taken = np.concatenate([self._taken, box[None] + [[-1], [1]], line])
        end = (np.clip(centre, *box) - box[0]) / size  # the line ends at the nearest edge or corner of the name
        join = {"arrowstyle": "-", "color": point.colour, "linewidth": 0.6, "relpos": tuple(end), "patchA": None}
        self._axes.annotate(
            point.name,
            (point.x, point.y),
            tuple(box.mean(0) - centre),
            textcoords="offset points",
            ha="center",
            va="center",
            color=point.colour,
            size=NAME_SIZE,
            arrowprops=join | {"shrinkA": 0, "shrinkB": MARKER_RADIUS} if len(line) else None,
        )
        return True


def name_points(axes: Axes, points: Sequence[Point]) -> list[int]:
    """Write each name at the nearest place where it is clear, and return the indices of those that had no such place.

    They are marked with their numbers, from 1, for a legend to explain. A point without a name is only kept clear of.
    """
    layout = _Layout(axes, points)
    numbered = []
    for index, point in enumerate(points):
        if point.name and not layout.write(point):
            layout.write(point._replace(name=f"[{index + 1}]"), anywhere=True)
            numbered.append(index)
    return numbered
