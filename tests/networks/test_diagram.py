import itertools

import numpy as np
import pytest
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch
from matplotlib.path import Path

import notebook_harness as nh
from notebook_harness.core.result import Box
from notebook_harness.notebook.diagram import diagram


def boxes_of(network):
    return network.exhibits(network.spec()).diagram


DENSELY_JOINED = [Box(f"n{n}", "$f^{$" * bool(n), tuple(f"n{m}" for m in range(n))) for n in range(5)]


@pytest.mark.parametrize(
    "boxes", [boxes_of(nh.layers.TransformerBlock()), boxes_of(nh.layers.MultiboxDetection()), DENSELY_JOINED]
)
def test_every_edge_is_drawn_and_nothing_runs_through_a_box(boxes):
    figure = diagram(boxes)
    figure.draw_without_rendering()
    axes = figure.axes[0]
    shapes = [patch.get_window_extent().padded(-3) for patch in axes.patches if isinstance(patch, FancyBboxPatch)]
    arrows = [patch for patch in axes.patches if isinstance(patch, FancyArrowPatch)]
    assert (len(shapes), len(arrows)) == (len(boxes), sum(len(box.sources) for box in boxes))
    assert not any(a.overlaps(b) for a, b in itertools.combinations(shapes, 2))
    for arrow in arrows:
        shaft, *_ = arrow.get_path().transformed(axes.transData).to_polygons(closed_only=False)
        path = Path(shaft)
        assert not any(path.intersects_bbox(shape, filled=False) for shape in shapes)
        assert np.all((path.vertices >= 0) & (path.vertices <= figure.bbox.size))
