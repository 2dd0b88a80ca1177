from dataclasses import dataclass

import numpy as np
import pytest

import notebook_harness as nh
from notebook_harness.core import storage

ROWS = [("batch", 5)]
add = nh.Function(np.add, lambda grad, a, b: (grad, grad))


@dataclass
class Linear(nh.Layer):
    weight: np.ndarray

    def forward(self, x):
        return x @ self.weight.T

    def backward(self, grad, x):
        return grad @ self.weight, {"weight": grad.reshape(-1, grad.shape[-1]).T @ x.reshape(-1, x.shape[-1])}


def linear(seed=0):
    return Linear(np.random.default_rng(seed).normal(0, 0.5, (5, 5)).astype(np.float32))


@dataclass
class Tanh(nh.Layer):
    gain: float = 1.0
    slope: float = 1.0

    def forward(self, x):
        return self.gain * np.tanh(x)

    def backward(self, grad, x):
        return self.slope * grad * (1 - np.tanh(x) ** 2)

    def independent_reference(self):
        return nh.Function(np.tanh)


def around(middle):
    nodes = {"first": (linear(), "x"), "middle": (middle, "first"), "squash": (Tanh(), "middle")}
    return nh.Graph(["x"], nodes | {"last": (linear(1), "squash"), "sum": (add, "last", "x")})


def blamed(graph, inputs=ROWS, **options):
    return {result.check: result.part for result in nh.validate(graph, inputs, **options).failures}


def test_several_inputs_and_outputs_and_a_value_used_twice():
    halves = nh.Function(lambda x: (x[:, :2], x[:, 2:4]), lambda g, x: np.hstack([*g, 0 * x[:, 4:]]))
    nodes = {"h": (halves, "x"), "sum": (add, "h:0", "h:1"), "twice": (add, "sum", "sum"), "out": (add, "twice", "y")}
    graph = nh.Graph(["x", "y"], nodes, ["out", "h:1"])

    def reference(x, y):
        return 2 * (x[:, :2] + x[:, 2:4]) + y, x[:, 2:4]

    report = nh.validate(graph, {"y": ("batch", 2), "x": ("batch", 5)}, reference=reference)
    assert report.ok, report
    assert report["differential"].status == "passed"


def test_a_layer_in_two_nodes_shares_its_weight_and_sums_its_gradient():
    shared = linear()
    graph = nh.Graph.chain(a=shared, squash=Tanh(), b=shared)
    assert list(graph.weights) == ["a.weight"]
    assert nh.validate(graph, ROWS, checks=["differential", "serialization"]).ok


def masked(**options):
    keep = nh.Function(lambda x, mask: x * mask, lambda grad, x, mask: (grad * mask, None))
    nodes = {"h": (linear(), "x"), "mask": (lambda x: x > 0, "h"), "kept": (keep, "h", "mask")}
    return nh.Graph(["x"], nodes, **options)


def test_a_node_that_needs_no_backward_is_listed_in_no_grad():
    report = nh.validate(masked(), ROWS, checks="differential")
    assert report["differential"].status == "skipped"
    assert any("no backward in mask" in item for item in report.unverified)
    assert nh.validate(masked(no_grad=["mask"]), ROWS, checks="differential").ok


def test_no_grad_on_a_node_that_has_a_slope_is_caught():
    graph = nh.Graph(["x"], {"h": (np.tanh, "x"), "y": (add, "h", "x")}, no_grad="h")
    assert nh.validate(graph, ROWS, checks="differential")["differential"].status == "failed"


def test_weights_and_wiring_come_back_from_what_was_saved():
    def wired(seed, source):
        return nh.Graph(["x"], {"a": (linear(seed), "x"), "b": (Tanh(1 + seed), "a"), "y": (add, "b", source)})

    original, x = wired(0, "x"), np.ones((2, 5), np.float32)
    loaded = wired(1, "a").rebuilt(storage.load(*storage.dump(original.save())))
    assert np.array_equal(loaded(x), original(x))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nh.Graph(["x"], {"x": (np.tanh, "x")}), "are called 'x'"),
        (lambda: nh.Graph(["x"], {"a.b": (np.tanh, "x")}), "identifier"),
        (lambda: nh.Graph(["x"], {"a": (np.tanh, "b"), "b": (np.tanh, "a")}), "earlier node 'b'"),
        (lambda: nh.Graph(["x"], {"a": (Tanh(), "x", "x")}), r"can't call Tanh\(x, x\)"),
        (lambda: nh.Graph(["x"], {"a": (np.tanh, "x"), "b": (np.tanh, "x")}), "'a' leads to no output"),
        (lambda: nh.Graph(["x"], {"a": (np.tanh, "x")}, "a:1")(np.ones(2)), "'a' gives 1 output"),
        (lambda: around(Tanh()).replaced(midle=Tanh()), "Did you mean 'middle'"),
        (lambda: masked().vjp(np.ones((1, 5))), "'mask' has no backward"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(nh.UsageError, match=message):
        build()


def crashes_when_tall(x):
    if len(x) > 100:
        raise IndexError("too tall")
    return x


def identity_with(forward=lambda x: x, backward=lambda grad, x: grad):
    return nh.Function(forward, backward)


@pytest.mark.parametrize(
    ("middle", "checks"),
    [
        (Tanh(), []),
        (Tanh(slope=1.01), ["differential"]),
        (Tanh(gain=1.01), ["reference", "differential"]),
        (identity_with(lambda x: x - x.mean(0), lambda grad, x: grad - grad.mean(0)), ["batch"]),
        (identity_with(backward=lambda grad, x: grad + 0.1 * np.roll(grad, 1, 0)), ["batch", "differential"]),
        (identity_with(crashes_when_tall), ["reference", "batch", "differential"]),
    ],
)
def test_the_broken_node_is_blamed(middle, checks):
    found = blamed(around(middle), checks=["reference", "batch", "differential"])
    assert found == dict.fromkeys(checks, "middle")


def test_blame_goes_down_into_nested_graphs_and_the_diagram_marks_it(tmp_path):
    report = nh.validate(around(around(Tanh(slope=1.01))), ROWS, checks="differential")
    assert report["differential"].part == "middle.middle"
    assert [row[2] for row in report["differential"].tables[0].rows] == ["passed", "failed", *["passed"] * 3]
    assert "marks a node that fails" in report.save(tmp_path / "report.html").read_text()


def test_a_reference_graph_lends_its_nodes():
    graph, reference = around(identity_with(np.sin)), around(identity_with(np.arctan))
    assert blamed(graph, reference=reference, checks="reference") == {"reference": "middle"}


def test_with_no_reference_for_the_nodes_none_is_blamed_and_the_suspects_are_listed():
    graph = nh.Graph.chain(squash=Tanh(), wave=np.sin)
    result = nh.validate(graph, ROWS, reference=lambda x: np.cos(np.tanh(x)), checks="reference")["reference"]
    assert result.part is None
    assert result.message.endswith("or at wave, which could not be judged in full")


def test_a_node_is_not_blamed_for_values_that_it_never_gets():
    def root(x):
        assert (x > 0).all()
        return np.sqrt(x)

    positive = nh.Function(lambda x: 1 + x * x, lambda grad, x: 2 * x * grad)
    graph = nh.Graph.chain(a=positive, root=nh.Function(root, lambda g, x: g / (2 * root(x))), last=Tanh(slope=1.01))
    assert blamed(graph, checks="differential") == {"differential": "last"}


def test_a_node_is_not_blamed_for_giving_a_mask_no_gradient():
    keep = nh.Function(np.multiply, lambda grad, x, mask: (grad * mask, None))
    nodes = {"half": (lambda m: m / 2, "mask"), "kept": (keep, "x", "half"), "last": (Tanh(slope=1.01), "kept")}
    graph, inputs = nh.Graph(["x", "mask"], nodes, no_grad="half"), [*ROWS, nh.Input(ROWS[0], grad=False)]
    assert blamed(graph, inputs, checks="differential") == {"differential": "last"}


def test_a_node_that_mixes_along_another_axis_is_not_blamed_for_the_batch():
    graph = nh.Graph.chain(
        swap=np.transpose, scan=lambda x: np.cumsum(x, 0), leak=lambda x: x + 0.01 * x[:, :1], back=np.transpose
    )
    assert blamed(graph, checks="batch") == {"batch": "leak"}


def test_a_node_with_a_folded_batch_is_not_blamed():
    graph = nh.Graph.chain(
        fold=np.ravel,
        scan=lambda x: np.cumsum(x.reshape(-1, 5), 1).ravel(),
        unfold=lambda x: x.reshape(-1, 5),
        leak=lambda x: x + 0.01 * x[:1],
    )
    assert blamed(graph, checks="batch") == {"batch": "leak"}


def test_blame_works_on_examples():
    example = np.random.default_rng(0).standard_normal((3, 5), np.float32)
    assert blamed(around(Tanh(slope=1.01)), [example], checks="differential") == {"differential": "middle"}
    assert blamed(around(lambda x: x - x.mean(0)), [example], checks="batch") == {"batch": "middle"}


def test_a_stored_pair_blames_the_node_that_is_wrong_on_its_inputs():
    x = np.full((1, 5), 0.25, np.float32)
    graph = nh.Graph.chain(same=identity_with(), squash=Tanh(gain=1.1))
    assert blamed(graph, pairs=[(x, np.tanh(x))], checks="pairs") == {"pairs": "squash"}


def test_a_kernel_fault_is_blamed_on_its_node():
    source = "__global__ void copy(float* y, const float* x, int n) { for (int i = 0; i <= n; ++i) y[i] = x[i]; }"

    def copy(x):
        y = nh.empty(x.shape, x.dtype)
        nh.Kernel.from_source(source, "copy")(y, np.ascontiguousarray(x), x.size, block=1)
        return y

    graph = nh.Graph.chain(gelu=nh.layers.GELU(), copy=copy, softmax=nh.layers.Softmax())
    assert blamed(graph, [(2, 5)], checks="gpu") == {"gpu": "copy"}


class Forgetful(Tanh):
    def save(self):
        return Tanh().save()


def doubled_in_place(x):
    x *= 2
    return x


@pytest.mark.parametrize(
    ("first", "check"),
    [
        (Forgetful(gain=2.0), "serialization"),
        (doubled_in_place, "purity"),
        (lambda x: x.ravel("K").reshape(x.shape) + 0, "layout"),
    ],
)
def test_the_other_checks_blame_too(first, check):
    graph = nh.Graph.chain(first=first, linear=linear(), squash=Tanh())
    assert blamed(graph, [(4, 5)], checks=check) == {check: "first"}


def test_nodes_after_one_that_gives_nan_are_not_blamed():
    def strict(x):
        assert np.isfinite(x).all()
        return x

    graph = nh.Graph.chain(squash=Tanh(gain=np.nan), strict=strict)
    result = nh.validate(graph, [(4, 5)], checks="reference")["reference"]
    assert (result.status, result.part) == ("crashed", "squash")
