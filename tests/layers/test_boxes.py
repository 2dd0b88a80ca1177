"""The box operators at their edges, with answers worked out from the definitions."""

import numpy as np
import pytest

from notebook_harness import layers

BLANK = [-1] * 6
#: LEFT is half of WHOLE: their IoU is exactly 0.5. LEFT and RIGHT only touch.
WHOLE, LEFT, RIGHT, FAR = [0, 0, 2, 1], [0, 0, 1, 1], [1, 0, 2, 1], [5, 5, 6, 6]


def floats(values):
    return np.array(values, np.float32)


def test_priors_follow_sizes_ratios_and_the_images_shape(form):
    out = form(layers.MultiboxPrior((0.5, 0.25), (100, 4)))(np.zeros((3, 1, 1, 2), np.float32))
    first_cell = [[0.125, 0.25, 0.375, 0.75], [0.1875, 0.375, 0.3125, 0.625], [0, 0.375, 0.5, 0.625]]
    assert out.dtype == np.float32
    assert out.tolist() == [first_cell + [[x1 + 0.5, y1, x2 + 0.5, y2] for x1, y1, x2, y2 in first_cell]]


def test_priors_take_steps_and_offsets_as_y_then_x_and_clip(form):
    layer = layers.MultiboxPrior((0.5,), steps=(0.5, 0.25), offsets=(1, 0), clip=True)
    expected = [[0, 0.25, 0.25, 0.75], [0, 0.25, 0.5, 0.75], [0, 0.75, 0.25, 1], [0, 0.75, 0.5, 1]]
    assert form(layer)(np.zeros((1, 1, 2, 2), np.float32)).tolist() == [expected]


def test_decoding_keeps_a_score_at_the_threshold_and_ignores_the_background(form):
    cls_prob = floats([[[0, 0.9, 0], [0.29, 0.3, 0.1], [0.1, 0.3, 0.5]]])
    loc_pred = floats([[0] * 4 + [1, -1, np.log(2), np.log(3) / 4] + [0] * 4])
    layer = layers.MultiboxTransformLoc(clip=False, threshold=0.3, variances=(0.5, 0.25, 1, 4))
    out, valid_count = form(layer)(cls_prob, loc_pred, floats([[FAR, [0, 0, 2, 4], WHOLE]]))
    assert valid_count.tolist() == [2]
    np.testing.assert_allclose(out[0], [[0, 0.3, 0, -5, 4, 7], [1, 0.5, *WHOLE], BLANK], atol=2e-6)


def test_with_only_a_background_nothing_is_kept(form):
    out, valid_count = form(layers.MultiboxTransformLoc(threshold=0))(
        floats([[[1]]]), floats([[0] * 4]), floats([[FAR]])
    )
    assert (out.tolist(), valid_count.tolist()) == ([[BLANK]], [0])


@pytest.mark.parametrize(("id_index", "kept"), [(0, [1, 4]), (-1, [1, 2, 4])])
def test_valid_rows_are_above_the_threshold_in_the_datas_type(form, id_index, kept):
    data = floats([[[0, 0.4], [1, 0.5], [-1, 0.9], [0, np.nan], [0, 0.41]]])
    valid_count, out, indices = form(layers.GetValidCounts(0.4, id_index))(data)
    rest = 5 - len(kept)
    assert (valid_count.tolist(), indices.tolist()) == ([len(kept)], [kept + [-1] * rest])
    assert out.tolist() == [data[0, kept].tolist() + [[-1, -1]] * rest]


SUPPRESSIONS = {
    "an IoU at the threshold suppresses": ({}, [[0, 0.5, *LEFT], [0, 1, *WHOLE]], [1, None]),
    "an IoU just below doesn't": ({"iou_threshold": 0.5001}, [[0, 0.5, *LEFT], [0, 1, *WHOLE]], [1, 0]),
    "a blank stays between survivors": ({}, [[0, 3, *WHOLE], [0, 2, *LEFT], [0, 1, *FAR]], [0, None, 2]),
    "invalid_to_bottom closes the gap, and drops negative ids": (
        {"invalid_to_bottom": True},
        [[0, 4, *WHOLE], [0, 3, *LEFT], [-1, 2, *FAR], [0, 1, *FAR]],
        [0, 3, None, None],
    ),
    "a suppressed row suppresses nothing": ({}, [[0, 3, *LEFT], [0, 2, *WHOLE], [0, 1, *RIGHT]], [0, None, 2]),
    "a tie keeps the earlier row": ({}, [[0, 1, *LEFT], [0, 1, *WHOLE]], [0, None]),
    "classes are apart": ({}, [[0, 2, *LEFT], [1, 1, *LEFT]], [0, 1]),
    "unless forced": ({"force_suppress": True}, [[0, 2, *LEFT], [1, 1, *LEFT]], [0, None]),
    "a negative id suppresses nothing, but can be suppressed": (
        {"force_suppress": True},
        [[-1, 3, *LEFT], [0, 2, *LEFT], [-1, 1, *LEFT]],
        [0, 1, None],
    ),
    "scores up to 0 stay, uncounted": (
        {"max_output_size": 2},
        [[0, -2, *LEFT], [0, 0, *LEFT], [0, 1, *LEFT], [0, -3, *LEFT]],
        [2, 1, 0, 3],
    ),
    "but not past the limit": ({"max_output_size": 1}, [[0, 1, *LEFT], [0, 0, *FAR]], [0, None]),
    "a limit of 0 blanks all": ({"max_output_size": 0}, [[0, 1, *LEFT]], [None]),
    "suppressed rows don't count": ({"max_output_size": 2}, [[0, 3, *LEFT], [0, 2, *LEFT], [0, 1, *FAR]], [0, None, 2]),
    "top_k cuts before suppression": ({"top_k": 2}, [[0, 3, *LEFT], [0, 2, *LEFT], [0, 1, *FAR]], [0, None, None]),
    "corners are put in order": ({}, [[0, 2, *LEFT], [0, 1, 1, 1, 0, 0]], [0, None]),
    "empty boxes don't overlap": ({}, [[0, 2, 1, 1, 1, 1], [0, 1, 1, 1, 1, 1]], [0, 1]),
    "a threshold of 0 turns every step off": (
        {"iou_threshold": 0, "top_k": 1, "max_output_size": 1},
        [[0, 1, *LEFT], [0, 2, *LEFT]],
        [0, 1],
    ),
}


@pytest.mark.parametrize("name", SUPPRESSIONS)
def test_suppression(form, name):
    attrs, rows, places = SUPPRESSIONS[name]
    data, valid_count = floats([[*rows, [0, 99, *WHOLE]]]), np.array([len(rows)], np.int32)
    out = form(layers.NonMaxSuppression(**attrs, return_indices=False))(data, valid_count)
    assert out.tolist() == [[BLANK if row is None else rows[row] for row in places] + [BLANK]]
    if "invalid_to_bottom" not in attrs:
        names = 10 + np.arange(data.shape[1])[None]
        indices, count = form(layers.NonMaxSuppression(**attrs))(data, valid_count, names)
        kept = [10 + row for row in places if row is not None]
        assert (indices.tolist(), count.tolist()) == ([kept + [-1] * (data.shape[1] - len(kept))], [[len(kept)]])


def test_no_boxes_at_all(form):
    valid_count, out, indices = form(layers.GetValidCounts())(np.zeros((2, 0, 6), np.float32))
    box_indices, count = form(layers.NonMaxSuppression())(out, valid_count, indices)
    assert (box_indices.shape, count.tolist()) == ((2, 0), [[0], [0]])
