"""Layered layout of a graph's nodes and plates. Coordinates are in inches, and y increases downward."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, combinations, groupby
from math import dist, inf
from operator import xor
from typing import NamedTuple

from ppgen.dag.trace import Node, Plate

NODE_HEIGHT = 0.56
_CHARACTER_WIDTH = 0.085
_NODE_GAP = 0.3
_PLATE_MARGIN = 0.13  # Between a plate's border and its contents.
_CAPTION_HEIGHT = 0.15
_MAX_OPTIMIZED_NODES = 24  # Local search is too slow for larger graphs.

Point = tuple[float, float]
Centers = dict[str, Point]


class Bounds(NamedTuple):
    """An axis-aligned rectangle."""

    left: float
    top: float
    right: float
    bottom: float

    def is_near(self, other: "Bounds", gap: float) -> bool:
        """Test whether two rectangles overlap or are close.

        Args:
            other: The second rectangle.
            gap: The minimum separation.

        Returns:
            Whether they are separated by less than `gap` along both axes.
        """
        x_gap = max(self.left - other.right, other.left - self.right)
        y_gap = max(self.top - other.bottom, other.top - self.bottom)
        return max(x_gap, y_gap) < gap


@dataclass(frozen=True)
class PlateBox:
    """A rectangle that encloses nodes of one plate.

    Attributes:
        caption: The name and size of the plate.
        members: The names of the enclosed nodes.
        depth: The nesting level, which is 1 for an innermost box.
    """

    caption: str
    members: frozenset[str]
    depth: int


class Layout:
    """Positions at which children are below their parents, and no box covers a node outside its plate.

    Args:
        sites: The nodes by name, in program order.

    Attributes:
        edges: The (parent, child) pairs.
        widths: The width of each node.
        boxes: The boxes of the plates, innermost first.
        centers: The (x, y) position of each node.
    """

    def __init__(self, sites: Mapping[str, Node]) -> None:
        self.edges = [(parent, name) for name, site in sites.items() for parent in site.inputs]
        self.widths = {name: max(NODE_HEIGHT, _CHARACTER_WIDTH * len(name) + 0.3) for name in sites}
        groups = _group_by_plates(sites)
        self.boxes = _build_boxes(groups)
        self.centers = self._initialize_centers(groups, _assign_rows(list(sites), self.edges))
        if len(sites) <= _MAX_OPTIMIZED_NODES:
            self._optimize_centers()

    def get_node_bounds(self, name: str, centers: Centers | None = None) -> Bounds:
        """Compute the extent of a node.

        Args:
            name: The name of the node.
            centers: Candidate positions to use instead of `self.centers`.

        Returns:
            The bounding rectangle of the node.
        """
        (x, y), width = (centers or self.centers)[name], self.widths[name]
        return Bounds(x - width / 2, y - NODE_HEIGHT / 2, x + width / 2, y + NODE_HEIGHT / 2)

    def get_box_bounds(self, box: PlateBox, centers: Centers | None = None) -> Bounds:
        """Compute the extent of a plate's box.

        Args:
            box: One of `self.boxes`.
            centers: Candidate positions to use instead of `self.centers`.

        Returns:
            The rectangle around its nodes, its nested boxes and its caption.
        """
        node_bounds = [self.get_node_bounds(name, centers) for name in box.members]
        left, top, right, bottom = compute_bounding_box(node_bounds)
        margin, captions = box.depth * _PLATE_MARGIN, box.depth * _CAPTION_HEIGHT
        x_margin = margin + max(0, self._measure_caption(box) - (right - left)) / 2
        return Bounds(left - x_margin, top - margin, right + x_margin, bottom + margin + captions)

    def is_near_node(self, name: str, point: Point, centers: Centers | None = None) -> bool:
        """Test whether an edge through `point` collides with a node.

        Args:
            name: The name of the node.
            point: A point on the edge.
            centers: Candidate positions to use instead of `self.centers`.

        Returns:
            Whether `point` is inside the node's bounding rectangle, padded by 0.06 inches.
        """
        x, y = (centers or self.centers)[name]
        return abs(point[0] - x) < self.widths[name] / 2 + 0.06 and abs(point[1] - y) < NODE_HEIGHT / 2 + 0.06

    def _measure_caption(self, box: PlateBox) -> float:
        # An outer box must contain its nested boxes, whose captions may be wider than their nodes.
        inner = [other for other in self.boxes if other.members <= box.members and other.depth <= box.depth]
        return max(0.8 * _CHARACTER_WIDTH * len(other.caption) - 0.1 for other in inner)

    def _initialize_centers(self, groups: dict[frozenset[Plate], list[str]], rows: dict[str, int]) -> Centers:
        """Return a wide layout without overlaps, in which each group has its own columns."""
        depth = max((box.depth for box in self.boxes), default=0)
        row_spacing = NODE_HEIGHT + _NODE_GAP + max(0.15, depth * (_PLATE_MARGIN + _CAPTION_HEIGHT))
        self._grid_step = (max(self.widths.values()) + _NODE_GAP) / 2
        max_width = max([2 * self._grid_step, *map(self._measure_caption, self.boxes)])
        group_spacing = (1 + (max_width + 2 * depth * _PLATE_MARGIN) // self._grid_step) * self._grid_step
        centers: Centers = {}
        left = 0.0
        for names in groups.values():
            for row, row_names in groupby(sorted(names, key=rows.__getitem__), rows.__getitem__):
                for column, name in enumerate(row_names):
                    centers[name] = left + 2 * self._grid_step * column, row * row_spacing
            left = max(x for x, _ in centers.values()) + group_spacing
        return centers

    def _optimize_centers(self) -> None:
        """Minimize the cost by local search over horizontal moves of nodes and plates."""
        groups = [{name} for name in self.centers] + [set(box.members) for box in self.boxes]
        groups += [{name, *(a for a, b in self.edges if b == name)} for name in self.centers]
        best_cost, previous_cost = self._compute_cost(self.centers, inf), inf
        while best_cost < previous_cost:
            previous_cost = best_cost
            for group in groups:
                for centers in self._generate_moves(self.centers, group):
                    if (cost := self._compute_cost(centers, best_cost)) < best_cost - 1e-9:
                        self.centers, best_cost = centers, cost

    def _generate_moves(self, centers: Centers, group: set[str]) -> Iterator[Centers]:
        xs = [x for x, _ in centers.values()]
        max_steps = round((max(xs) - min(xs)) / self._grid_step) + 2
        for steps in range(-max_steps, max_steps + 1):
            yield centers | {n: (centers[n][0] + steps * self._grid_step, centers[n][1]) for n in group}
        if len(group) == 1:
            (name,) = group
            for other, center in centers.items():
                if center[1] == centers[name][1]:
                    yield centers | {name: center, other: centers[name]}

    def _compute_cost(self, centers: Centers, max_cost: float) -> float:
        """Penalize edge length, width and crossings. Return inf early if the cost reaches `max_cost`."""
        segments = [(centers[a], centers[b]) for a, b in self.edges]
        xs = [x for x, _ in centers.values()]
        cost = sum(dist(*segment) ** 2 for segment in segments) / 4 + (max(xs) - min(xs)) / 4
        if cost >= max_cost or self._has_overlap(centers):
            return inf
        cost += sum(_segments_intersect(*first, *second) for first, second in combinations(segments, 2))
        for (x0, y0), (x1, y1) in segments:
            for name, (_, y) in centers.items():
                if y0 < y < y1:
                    cost += 5 * self.is_near_node(name, (x0 + (x1 - x0) * (y - y0) / (y1 - y0), y), centers)
        return cost

    def _has_overlap(self, centers: Centers) -> bool:
        shapes = [(frozenset({name}), self.get_node_bounds(name, centers)) for name in centers]
        shapes += [(box.members, self.get_box_bounds(box, centers)) for box in self.boxes]
        pairs = combinations(shapes, 2)
        return any(first.is_near(second, 0.1) and a.isdisjoint(b) for (a, first), (b, second) in pairs)


def compute_bounding_box(rectangles: Sequence[Bounds]) -> Bounds:
    """Compute the bounding box of rectangles.

    Args:
        rectangles: At least one rectangle.

    Returns:
        The smallest rectangle that contains them all.
    """
    lefts, tops, rights, bottoms = zip(*rectangles, strict=True)
    return Bounds(min(lefts), min(tops), max(rights), max(bottoms))


def _assign_rows(names: list[str], edges: list[tuple[str, str]]) -> dict[str, int]:
    """Return each node's row index: below all its parents, and as close to its children as possible."""
    rows = dict.fromkeys(names, 0)
    for parent, child in edges:
        rows[child] = max(rows[child], rows[parent] + 1)
    for name in reversed(names):
        rows[name] = min((rows[child] - 1 for parent, child in edges if parent == name), default=rows[name])
    return rows


def _group_by_plates(sites: Mapping[str, Node]) -> dict[frozenset[Plate], list[str]]:
    """Group the sites by their set of plates. Gray code order keeps the groups of a plate adjacent."""
    groups: dict[frozenset[Plate], list[str]] = {}
    for name, site in sites.items():
        groups.setdefault(site.plates, []).append(name)
    plates = sorted(frozenset().union(*groups), key=lambda p: (-sum(p in group for group in groups), p))
    order = sorted(groups, key=lambda group: list(accumulate((plate in group for plate in plates), xor)))
    return {group: groups[group] for group in order}


def _build_boxes(groups: dict[frozenset[Plate], list[str]]) -> list[PlateBox]:
    """Return a box for each run of adjacent groups in a plate, innermost first."""
    runs = []
    for plate in sorted(frozenset().union(*groups)):
        for shared, run in groupby(groups, {plate}.intersection):
            if shared:
                runs.append((plate, frozenset(name for group in run for name in groups[group])))
    boxes: list[PlateBox] = []
    for plate, members in sorted(runs, key=lambda run: len(run[1])):
        depth = 1 + max((box.depth for box in boxes if box.members & members), default=0)
        caption = f"{plate.name} ({plate.size})" if plate.size > 0 else plate.name
        boxes.append(PlateBox(caption, members, depth))
    return boxes


def _segments_intersect(a: Point, b: Point, c: Point, d: Point) -> bool:
    def orient(p: Point, q: Point, r: Point) -> float:
        return (q[0] - p[0]) * (r[1] - p[1]) - (q[1] - p[1]) * (r[0] - p[0])

    return orient(a, b, c) * orient(a, b, d) < -1e-9 and orient(c, d, a) * orient(c, d, b) < -1e-9
