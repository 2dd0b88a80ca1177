import json

import pytest

import notebook_harness as nh
from notebook_harness.runs.pair_files import check_pair_files

DENSE = {
    "name": "worked case",
    "op": "dense",
    "attrs": {},
    "inputs": {"data": [[1, 2]], "weight": [[3, 4], [0.5, 0]]},
    "expected": {"out": [[11, 0.5]]},
    "dtype": "float32",
    "rtol": 1e-5,
    "atol": 0,
}
TOPK = {**DENSE, "op": "topk", "inputs": {"data": [0.1, 0.7]}, "expected": {"indices": [1], "values": [0.7]}, "rtol": 0}


@pytest.fixture
def check(tmp_path):
    def run(content, encoding="utf-8"):
        path = tmp_path / "pairs.json"
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding)
        return check_pair_files([path])

    return run


def test_every_golden_case_holds(root):
    paths = sorted((root.parent / "shared" / "golden").glob("*.json"))
    if not paths:
        pytest.skip("the golden values are not beside this checkout")
    count = sum(len(json.loads(path.read_bytes())) for path in paths)
    report = check_pair_files(paths)
    assert report.ok, report
    assert str(report).startswith(f"{count} of {count} pairs held")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_right_pairs_hold_however_the_file_was_saved(check, encoding):
    assert str(check([DENSE, TOPK], encoding)).startswith("2 of 2 pairs held")


def test_a_wrong_value_is_named_for_the_reference_and_the_kernels(check):
    report = check([DENSE, {**DENSE, "name": "off", "expected": {"out": [[11, 0.50001]]}}])
    assert not report.ok
    for words in ("off  FAILED", "at [0, 1] the reference gives 0.5,", "the kernels give 0.5,", "1 of 2 pairs held"):
        assert words in str(report)


@pytest.mark.parametrize("side", ["formula", "launch"])
def test_either_side_alone_can_fail(check, monkeypatch, side):
    monkeypatch.setattr(nh.layers.Square, side, lambda self, x: 2 * x)
    (outcome,) = check([{**DENSE, "op": "square", "inputs": {"x": [3]}, "expected": {"out": [9]}}]).outcomes
    (problem,) = outcome.problems
    assert ("the reference gives 6" if side == "formula" else "the kernels give 6") in problem


@pytest.mark.parametrize(
    "pair",
    [
        {**DENSE, "expected": {"out": [11, 0.5]}},
        {**DENSE, "expected": {"out": [[11, float("nan")]]}},
        {**DENSE, "expected": {"out": [[11, float("inf")]]}},
        {**TOPK, "expected": {"indices": [0]}, "atol": 5},
    ],
)
def test_shapes_integers_and_finiteness_get_no_tolerance(check, pair):
    assert not check([pair]).ok


def test_a_score_at_its_threshold_is_compared_in_the_pairs_type(check):
    case = {"attrs": {"score_threshold": 0.4}, "inputs": {"data": [[[0, 0.4]]]}, "expected": {"valid_count": [0]}}
    assert check([{**DENSE, "op": "get_valid_counts", **case}]).ok


def test_weights_and_statistics_may_be_attributes_or_inputs(check):
    case = {"attrs": {"eps": 0, "running_mean": [1]}, "inputs": {"x": [[7]], "running_var": [4]}}
    assert check([{**DENSE, "op": "batch_norm", **case, "expected": {"out": [[3]]}}]).ok


def test_sampled_rows_can_fail(check):
    prior = {**DENSE, "op": "multibox_prior", "inputs": {"data_shape": [1, 3, 2, 2]}}
    for last, ok in ((1.25, True), (1.5, False)):
        expected = {"shape": [1, 4, 4], "rows": [3], "out_rows": [[0.25, 0.25, 1.25, last]]}
        assert check([{**prior, "expected": expected}]).ok == ok


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[{", "pairs.json is not JSON"),
        ([], "must hold a list of pairs"),
        ([{"op": "dense"}], "pair 0: it has no inputs and no expected"),
        ([{**DENSE, "op": "dence"}], "worked case: unknown op 'dence'. Did you mean 'dense'"),
        ([{**DENSE, "attributes": {}}], "unknown key 'attributes'"),
        ([{**DENSE, "attrs": {"unit": 2}}], "Did you mean 'units'"),
        ([{**DENSE, "op": "get_valid_counts_nms", "attrs": {"topk": 2}}], "worked case: .*'topk'"),
        ([{**DENSE, "expected": {}}], "expected must be an object"),
        ([{**DENSE, "expected": {"y": 1}}], "unknown output 'y'"),
        ([{**DENSE, "rtol": "1e-5"}], "rtol must be a number"),
        ([{**DENSE, "inputs": {"data": [[1], [1, 2]]}}], "input data has rows of different lengths"),
        ([{**DENSE, "inputs": {"data": [None]}}], "only numbers"),
        ([{**DENSE, "dtype": "int32"}], "input weight holds values that int32 can't"),
        ([{**DENSE, "inputs": {"data": [[1]]}}], r"worked case: Dense takes \(data, weight, bias\)"),
        ([{**DENSE, "inputs": {"data": [[1]], "weight": [[1, 2]]}}], "worked case: Dense needs data"),
    ],
)
def test_a_mistake_in_the_file_is_named(check, content, message):
    with pytest.raises(nh.UsageError, match=message):
        check(content)


def test_a_files_pairs_can_be_attached_to_a_spec():
    shapes = [("batch", "k"), ("units", "k")]
    for layer, status in ((lambda x, w: x @ w.T, "passed"), (lambda x, w: 2 * x @ w.T, "failed")):
        assert nh.validate(layer, shapes, pairs=[DENSE], checks=["pairs"])["pairs"].status == status


@pytest.mark.parametrize(("stored", "status", "words"), [(11, 0, "1 of 1 pair held"), (12, 1, "0 of 1 pair held")])
def test_the_command_needs_no_target(command, tmp_path, stored, status, words):
    (tmp_path / "pairs.json").write_text(json.dumps([{**DENSE, "expected": {"out": [[stored, 0.5]]}}]))
    done = command("check", "--pairs", tmp_path / "pairs.json")
    assert (done.returncode, words in done.stdout) == (status, True), done.stdout + done.stderr
