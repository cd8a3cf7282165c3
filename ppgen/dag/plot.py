"""Plots a graph in plate notation with matplotlib."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Ellipse, FancyArrowPatch, Patch, Rectangle

from ppgen.dag.layout import NODE_HEIGHT, Bounds, Layout, compute_bounding_box
from ppgen.dag.trace import Node

_LINE_COLOR, _OBSERVED_COLOR, _PLATE_COLOR = "0.15", "0.8", "0.45"
_PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False, "zorder": 4}
_PADDING = 0.2


def plot_graph(sites: Mapping[str, Node]) -> Figure:
    """Lay out and draw the nodes, edges and plates of a graph.

    Args:
        sites: The nodes by name, in program order.

    Returns:
        A Figure whose size fits the layout.
    """
    layout = Layout(sites)
    box_bounds = [layout.get_box_bounds(box) for box in layout.boxes]
    curvatures = {edge: _select_curvature(layout, *edge) for edge in layout.edges}
    arcs = [_compute_arc(layout, *edge, curvature) for edge, curvature in curvatures.items()]
    arc_bounds = [Bounds(*arc.min(0), *arc.max(0)) for arc in arcs]
    figure, axes = _create_axes([*box_bounds, *arc_bounds, *map(layout.get_node_bounds, sites)])

    for box, (left, top, right, bottom) in zip(layout.boxes, box_bounds, strict=True):
        size = right - left, bottom - top
        axes.add_patch(Rectangle((left, top), *size, fill=False, edgecolor=_PLATE_COLOR, label=box.caption))
        corner = right - 0.05, bottom - 0.04
        axes.text(*corner, box.caption, ha="right", va="bottom", size=8.5, color=_PLATE_COLOR, **_PLAIN_TEXT)
    nodes = {name: _draw_node(axes, layout, name, site) for name, site in sites.items()}
    for (parent, child), curvature in curvatures.items():
        arrow = FancyArrowPatch(
            layout.centers[parent],
            layout.centers[child],
            patchA=nodes[parent],
            patchB=nodes[child],
            shrinkA=0,
            shrinkB=1,
            arrowstyle="-" if sites[child].kind == "factor" else "-|>",
            connectionstyle=f"arc3,rad={curvature}",
            mutation_scale=12,
            color=_LINE_COLOR,
        )
        axes.add_patch(arrow)
    return figure


def _create_axes(contents: list[Bounds]) -> tuple[Figure, Axes]:
    """Create blank axes around `contents`, with one data unit per inch."""
    left, top, right, bottom = compute_bounding_box(contents) + _PADDING * np.array([-1, -1, 1, 1])
    figure = pyplot.figure(figsize=(right - left, bottom - top))
    axes = figure.add_axes((0, 0, 1, 1), aspect="equal", xlim=(left, right), ylim=(bottom, top))
    axes.set_axis_off()
    return figure, axes


def _draw_node(axes: Axes, layout: Layout, name: str, site: Node) -> Patch:
    (x, y), width = layout.centers[name], layout.widths[name]
    patch: Patch
    if site.kind == "factor":
        patch = Rectangle((x - width / 2, y - NODE_HEIGHT / 3), width, 2 * NODE_HEIGHT / 3)
    else:
        patch = Ellipse((x, y), width, NODE_HEIGHT, linestyle="--" if site.kind == "deterministic" else "-")
    fill = _OBSERVED_COLOR if site.kind in ("observed", "factor") else "white"
    patch.set(facecolor=fill, edgecolor=_LINE_COLOR, linewidth=1.1, zorder=3, label=name)
    axes.text(x, y, name, ha="center", va="center", size=10, color=_LINE_COLOR, **_PLAIN_TEXT)
    return axes.add_patch(patch)


def _select_curvature(layout: Layout, parent: str, child: str) -> float:
    """Return the smallest curvature among those whose arc collides with the fewest nodes."""
    top, bottom = layout.centers[parent][1], layout.centers[child][1]
    between = [name for name, (_, y) in layout.centers.items() if top < y < bottom]

    def count_collisions(curvature: float) -> int:
        arc = _compute_arc(layout, parent, child, curvature)
        return sum(any(layout.is_near_node(name, point) for point in arc) for name in between)

    return min((0.0, 0.15, -0.15, 0.3, -0.3, 0.45, -0.45), key=count_collisions)


def _compute_arc(layout: Layout, parent: str, child: str, curvature: float) -> np.ndarray:
    """Return points of shape (40, 2) on matplotlib's "arc3" connection with this curvature."""
    start, end = np.array(layout.centers[parent]), np.array(layout.centers[child])
    normal = np.array([start[1] - end[1], end[0] - start[0]])
    t = np.linspace(0, 1, 40)[:, None]
    return (1 - t) * start + t * end + 2 * t * (1 - t) * curvature * normal
