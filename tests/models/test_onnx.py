import json
import sys

import numpy as np
import pytest

import notebook_harness as nh
from tests.models.nets import blamed

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
helper, FLOAT, INT64 = onnx.helper, onnx.TensorProto.FLOAT, onnx.TensorProto.INT64


def node(kind, inputs, name, **attributes):
    return helper.make_node(kind, inputs.split(), [name], name, **attributes)


def write(folder, *slot, opset=17, batch="batch", **saving):
    """Embeds, folds the batch, multiplies, unfolds, and then goes from `h` through the slot to `slot`."""
    rng = np.random.default_rng(0)
    weights = {
        "table": rng.standard_normal((50, 6), np.float32),
        "w": rng.standard_normal((6, 6), np.float32),
        "rows": np.array([-1, 6]),
        "three": np.array([3, -1, 6]),
    }
    nodes = [
        node("Gather", "table ids", "embedded"),
        node("Add", "embedded extra", "summed"),
        node("Shape", "summed", "shape"),
        node("Reshape", "summed rows", "folded"),
        node("MatMul", "folded w", "product"),
        node("Reshape", "product shape", "h"),
        *(slot or [node("Softmax", "h", "slot", axis=-1)]),
        node("Tanh", "slot", "squashed"),
        node("MatMul", "squashed w", "y"),
    ]
    inputs = [
        helper.make_tensor_value_info("ids", INT64, [batch, "length"]),
        helper.make_tensor_value_info("extra", FLOAT, [batch, "length", 6]),
    ]
    tensors = [onnx.numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "net", inputs, [helper.make_tensor_value_info("y", FLOAT, None)], tensors)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1), helper.make_opsetid("mine", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), folder / "net.onnx", **saving)
    return folder / "net.onnx"


EXTERNAL = {"save_as_external_data": True, "location": "net.data", "size_threshold": 100}
EXAMPLE = {"ids": np.array([[3, 1, 4, 1]]), "extra": np.linspace(-1, 1, 24).reshape(1, 4, 6)}


def by_node(report, check):
    return {part.name: result for part in report.summary.parts for result in part.results if result.check == check}


@pytest.mark.parametrize("options", [{}, EXTERNAL, {"batch": None}])
def test_a_clean_graph_passes_every_check(tmp_path, options):
    report = nh.validate_model(write(tmp_path, **options))
    assert [result.status for result in report.results] == ["passed"] * 4, report
    assert {result.status for result in by_node(report, "reference").values()} == {"passed"}
    assert by_node(report, "batch")["product"].status == "passed"


def test_an_old_softmax_keeps_its_old_meaning(tmp_path):
    assert nh.validate_model(write(tmp_path, node("Softmax", "h", "slot", axis=1), opset=11)).ok


def test_the_evaluators_own_faults_raise_no_alarm(tmp_path):
    ones = node("Constant", "", "ones", value=onnx.numpy_helper.from_array(np.ones(4, np.float32)))
    norm = node("BatchNormalization", "h ones ones ones ones", "slot", momentum=0.9)
    pool = node("AveragePool", "h", "pool", kernel_shape=[4], strides=[4], ceil_mode=1, count_include_pad=1)
    report = nh.validate_model(write(tmp_path, ones, norm, pool, opset=11), EXAMPLE)
    assert report.ok, report
    assert [by_node(report, "reference")[name].status for name in ("slot", "pool")] == ["passed", "skipped"]


@pytest.mark.parametrize("inputs", [None, EXAMPLE])
@pytest.mark.parametrize(
    ("slot", "culprit"),
    [
        ([node("Softmax", "h", "slot", axis=0)], "slot"),
        ([node("ReduceMean", "h", "mean", axes=[0]), node("Sub", "h mean", "slot")], "mean"),
        ([node("Size", "h", "n"), node("Cast", "n", "count", to=FLOAT), node("Div", "h count", "slot")], "slot"),
    ],
)
def test_only_the_node_that_mixes_samples_is_blamed(tmp_path, slot, culprit, inputs):
    report = nh.validate_model(write(tmp_path, *slot), inputs)
    assert [result.check for result in report.failures] == ["batch"]
    assert blamed(report) == {culprit}, report
    assert [name for name, result in by_node(report, "batch").items() if result.status == "failed"] == ["", culprit]


def test_a_batch_size_that_was_frozen_in_export_is_blamed(tmp_path):
    assert blamed(nh.validate_model(write(tmp_path, node("Reshape", "h three", "slot")))) == {"slot"}


def test_mixing_that_reaches_no_output_is_no_fault(tmp_path):
    assert nh.validate_model(write(tmp_path, node("Softmax", "h", "idle", axis=0), node("Relu", "h", "slot"))).ok


def test_a_branch_reads_values_from_around_it(tmp_path):
    def branch(kind):
        return helper.make_graph([node(kind, "h", kind)], kind, [], [helper.make_tensor_value_info(kind, FLOAT, None)])

    yes = node("Constant", "", "yes", value=onnx.numpy_helper.from_array(np.array(True)))
    choice = node("If", "yes", "slot", then_branch=branch("Sin"), else_branch=branch("Cos"))
    report = nh.validate_model(write(tmp_path, yes, choice))
    assert report.ok and by_node(report, "reference")["slot"].status == "passed"


def test_a_node_that_the_evaluator_lacks_is_skipped_by_name(tmp_path):
    report = nh.validate_model(write(tmp_path, node("Gelu", "h", "slot", domain="com.microsoft")))
    assert report.ok and by_node(report, "reference")["slot"].status == "skipped"
    assert "reference: the reference evaluator can't run it (slot)" in report.unverified
    assert by_node(report, "reference")["y"].status == "passed"


def test_a_node_that_nothing_can_run_leaves_the_model_incomplete(tmp_path):
    report = nh.validate_model(write(tmp_path, node("Secret", "h", "slot", domain="mine")))
    assert [by_node(report, "reference")[name].status for name in ("h", "slot", "y")] == [
        "passed",
        "skipped",
        "skipped",
    ]
    assert not report.ok and report["optimization"].status == "incomplete"


def test_nodes_that_are_alike_share_a_session_but_not_a_verdict(tmp_path, monkeypatch):
    from notebook_harness.adapters.onnx import layer as adapter

    loaded = []

    def faulty(model, optimised=False, session=adapter.session):
        """Its Abs is right for positive inputs."""
        model = onnx.ModelProto.FromString(model.SerializeToString()) if hasattr(model, "graph") else onnx.load(model)
        loaded.append([found.op_type for found in model.graph.node])
        for found in model.graph.node:
            found.op_type = found.op_type.replace("Abs", "Identity")
        return session(model, optimised)

    monkeypatch.setattr(adapter, "session", faulty)
    chain = [("Sigmoid", "h", "a"), ("Abs", "a", "b"), ("Neg", "b", "c"), ("Abs", "c", "d"), ("Abs", "d", "slot")]
    report = nh.validate_model(write(tmp_path, *(node(*link) for link in chain)), EXAMPLE, checks="reference")
    assert [by_node(report, "reference")[name].status for name in ("b", "d", "slot")] == ["passed", "failed", "failed"]
    assert 1 <= loaded.count(["Abs"]) <= 3  # one for all three, and the float64 kernel for each that fails


@pytest.mark.parametrize("check", ["reference", "optimization"])
def test_a_runtime_that_gets_one_operator_wrong_is_traced_to_its_node(tmp_path, monkeypatch, check):
    from notebook_harness.adapters.onnx import layer as adapter

    def faulty(model, optimised=False, session=adapter.session):
        model = onnx.ModelProto.FromString(model.SerializeToString()) if hasattr(model, "graph") else onnx.load(model)
        for found in model.graph.node:
            if found.op_type == "Tanh" and (optimised or check == "reference"):
                found.op_type = "Softsign"
        return session(model, optimised)

    monkeypatch.setattr(adapter, "session", faulty)
    report = nh.validate_model(write(tmp_path))
    assert [(result.check, result.part) for result in report.failures] == [(check, "squashed")]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:200]), "truncated, or is not an ONNX model"),
        (lambda path: path.write_bytes(b""), "truncated, or is not an ONNX model"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        (lambda path: path.unlink(), "unknown file"),
        (lambda path: path.with_suffix(".data").unlink(), "net.data, which is missing"),
        (lambda path: path.with_suffix(".data").write_bytes(b"1234"), "Copy the whole data file"),
    ],
)
def test_a_damaged_file_is_refused_with_its_cause(tmp_path, damage, message):
    damage(path := write(tmp_path, **EXTERNAL))
    with pytest.raises(nh.UsageError, match=message):
        nh.validate_model(path)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"id": EXAMPLE["ids"], "extra": EXAMPLE["extra"]}, "Did you mean 'ids'"),
        ({"ids": EXAMPLE["ids"]}, "lack extra"),
        ({**EXAMPLE, "extra": np.zeros((1, 4, 5))}, r"has shape \[1, 4, 5\], but the model takes"),
        ({**EXAMPLE, "extra": np.zeros((1, 3, 6))}, "length=3, but elsewhere it is 4"),
        ({**EXAMPLE, "ids": EXAMPLE["ids"] + 0.5}, "takes int64"),
        ({**EXAMPLE, "ids": EXAMPLE["ids"] + 100}, "Check their shapes and values"),
        ({**EXAMPLE, "ids": np.array([None])}, "not an .npz file of numbers"),
    ],
)
def test_wrong_inputs_are_refused_with_their_cause(tmp_path, inputs, message):
    np.savez(tmp_path / "inputs.npz", **inputs)
    with pytest.raises(nh.UsageError, match=message):
        nh.validate_model(write(tmp_path), tmp_path / "inputs.npz")


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(nh.UsageError, match="pip install onnx onnxruntime"):
        nh.validate_model(write(tmp_path))


def test_the_command_reports_an_onnx_file_and_a_torch_model(tmp_path, command):
    write(tmp_path, node("Softmax", "h", "slot", axis=0))
    np.savez(tmp_path / "inputs.npz", **EXAMPLE)
    (tmp_path / "mine.py").write_text(
        "import torch\nmodel = torch.nn.Sequential(torch.nn.Tanh())\ninputs = [torch.randn(2, 3)]\n"
    )
    done = command("report", "net.onnx", "mine.py", "--inputs", "inputs.npz", "--jobs", 1, cwd=tmp_path)
    assert done.returncode == 1, done.stdout + done.stderr
    net, mine = (json.loads((tmp_path / f"reports/{name}.json").read_text()) for name in ("net", "Sequential"))
    assert [result["part"] for result in net["results"] if result["status"] == "failed"] == ["slot"]
    assert "ids 1×4" in net["description"]
    assert mine["ok"] and 'href="#layer-1"' in (tmp_path / "reports/Sequential.html").read_text()


def one_node(folder, kind, shape, weights, **attributes):
    """The file, and an input for it. `weights` gives the shapes of the node's other inputs."""
    rng, names = np.random.default_rng(0), [f"w{n}" for n in range(len(weights))]
    tensors = [
        onnx.numpy_helper.from_array(rng.standard_normal(size, np.float32), name)
        for name, size in zip(names, weights, strict=True)
    ]
    ends = ([helper.make_tensor_value_info(name, FLOAT, size)] for name, size in (("x", shape), ("y", None)))
    graph = helper.make_graph([node(kind, " ".join(["x", *names]), "y", **attributes)], "one", *ends, tensors)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9), folder / "one.onnx")
    return folder / "one.onnx", {"x": rng.standard_normal(shape, np.float32)}


DISPUTED = {
    "MaxPool": ((2, 3, 7, 7), [], {"kernel_shape": [2, 2], "strides": [2, 2], "auto_pad": "SAME_LOWER"}),
    "ConvTranspose": ((2, 2, 4, 4), [(2, 1, 3, 3), (2,)], {"group": 2}),
    "AveragePool": (
        (2, 3, 6, 6),
        [],
        {"kernel_shape": [4, 4], "strides": [4, 4], "ceil_mode": 1, "count_include_pad": 1},
    ),
    "LSTM": ((5, 2, 3), [(1, 16, 3), (1, 16, 4)], {"hidden_size": 4, "clip": 0.5}),
}


@pytest.mark.parametrize("kind", DISPUTED)
def test_a_node_is_not_failed_where_the_evaluator_is_the_wrong_one(tmp_path, kind):
    shape, weights, attributes = DISPUTED[kind]
    report = nh.validate_model(*one_node(tmp_path, kind, shape, weights, **attributes), batched=False)
    result = by_node(report, "reference")["y"]
    assert report.ok, report
    assert result.status == "passed" or any("evaluator differ, but" in item for item in report.unverified), result


@pytest.mark.parametrize(
    ("kind", "attributes", "ignored"),
    [
        ("LeakyRelu", {"alpha": 0.3}, "alpha"),
        ("AveragePool", {"kernel_shape": [3], "pads": [1, 1], "count_include_pad": 1}, "count_include_pad"),
    ],
)
def test_a_runtime_that_ignores_an_attribute_gets_no_benefit_of_the_doubt(
    tmp_path, monkeypatch, kind, attributes, ignored
):
    from notebook_harness.adapters.onnx import layer as adapter

    def faulty(model, optimised=False, session=adapter.session):
        model = onnx.ModelProto.FromString(model.SerializeToString()) if hasattr(model, "graph") else onnx.load(model)
        for found in model.graph.node:
            for attribute in [attribute for attribute in found.attribute if attribute.name == ignored]:
                found.attribute.remove(attribute)
        return session(model, optimised)

    monkeypatch.setattr(adapter, "session", faulty)
    result = nh.validate_model(*one_node(tmp_path, kind, (2, 3, 8), [], **attributes), checks="reference")["reference"]
    assert (result.status, result.part) == ("failed", "y"), result


@pytest.mark.parametrize("masked", [False, True])
def test_a_nan_is_blamed_on_the_node_where_it_began_unless_it_is_masked(tmp_path, masked):
    masking = [node("IsNaN", "root", "lost"), node("Where", "lost h root", "slot")]
    path = write(tmp_path, node("Sqrt", "h", "root"), *(masking if masked else [node("Neg", "root", "slot")]))
    result = nh.validate_model(path, EXAMPLE, checks="reference")["reference"]
    assert (result.status, result.part) == (("passed", None) if masked else ("failed", "root")), result
    drawn = nh.validate_model(path, checks="reference")
    assert not drawn.failures and any("NaN on drawn inputs (root)" in gap for gap in drawn.unverified) != masked


@pytest.mark.parametrize(("shape", "culprits"), [((), set()), ((6,), {"slot"})])
def test_a_nan_among_the_weights_fails_and_one_to_fill_with_does_not(tmp_path, shape, culprits):
    nan = helper.make_node("Constant", [], ["nan"], value=onnx.numpy_helper.from_array(np.full(shape, np.nan, "f4")))
    path = write(tmp_path, nan, node("Greater", "h extra", "large"), node("Where", "large nan h", "slot"))
    assert blamed(nh.validate_model(path, checks="reference")) == culprits
