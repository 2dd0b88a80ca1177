from types import SimpleNamespace

import numpy as np
import pytest

import notebook_harness as nh

jax = pytest.importorskip("jax")
jnp = jax.numpy
#: JAX compiles for each shape.
FEW = {"inputs": [(3, 4)], "batched": False}


def sine(slope, saved=lambda x: x):
    function = jax.custom_vjp(lambda x: jnp.sin(x))
    function.defvjp(lambda x: (jnp.sin(x), x), lambda x, grad: (grad * slope * jnp.cos(saved(x)),))
    return function


def test_a_right_function_is_ok_in_each_dtype():
    report = nh.validate(nh.from_jax(jnp.tanh), reference=np.tanh, dtypes=["float32", "bfloat16"], **FEW)
    assert report.ok and report["differential"].status == "passed" and not report.limits, report
    assert jnp.zeros(1).dtype == np.float32


@pytest.mark.parametrize(
    "wrap",
    [nh.from_jax, jax.jit, lambda f: f, lambda f: lambda x: f(x), lambda f: lambda x: f(x.at[0, 0].add(0))],
    ids=["wrapped", "jitted", "bare", "in a plain function", "taking only JAX arrays"],
)
def test_a_wrong_gradient_is_found_however_the_function_is_passed(wrap):
    assert nh.validate(wrap(sine(1.001)), checks="differential", **FEW)["differential"].status == "failed"
    assert nh.validate(wrap(sine(1)), checks="differential", **FEW)["differential"].status == "passed"


def test_weights_come_as_a_nest():
    def dense(parameters, x):
        return x @ parameters["w"] + jax.lax.stop_gradient(parameters["b"])

    result = nh.validate(nh.from_jax(dense), [{"w": (4, 2), "b": (2,)}, (3, 4)], checks="differential")["differential"]
    assert result.status == "failed" and "input 0['b']" in result.headline


def test_a_reference_in_jax_runs_in_float64():
    layer = nh.Function(lambda x: np.sin(x) * (1 + 1e-10))
    result = nh.validate(layer, reference=lambda x: jnp.sin(x), dtypes="float64", checks="reference", **FEW)
    assert result["reference"].status == "failed"


def test_a_lost_second_derivative_is_a_limit():
    report = nh.validate(nh.from_jax(sine(1, jax.lax.stop_gradient)), checks="differential", **FEW)
    assert report.ok and [limit.partition(":")[0] for limit in report.limits] == ["second derivative"]


def test_a_numpy_function_stays_one():
    assert nh.validate(np.tanh, **FEW)["differential"].status == "skipped"


def test_the_gradient_of_a_top_k_whose_scores_tie_in_float32():
    report = nh.validate(lambda x: jax.lax.top_k(jax.nn.softmax(x), 2), [(2, 8)], checks="differential")
    assert report.ok and "other choice" in [one.excuse for one in report["differential"].excused], report


@pytest.mark.parametrize(("platform", "beside"), [("gpu", "Kernels ran on: A GPU"), ("cpu", "Ran on the CPU")])
def test_a_report_names_the_device_that_jax_chose(monkeypatch, tmp_path, platform, beside):
    from notebook_harness.adapters import jax as adapter

    placed = SimpleNamespace(devices=lambda: [SimpleNamespace(platform=platform, device_kind="A GPU")])
    monkeypatch.setattr(adapter, "jnp", SimpleNamespace(**vars(jnp) | {"zeros": lambda shape: placed}))
    report = nh.validate(nh.Graph.chain(tanh=nh.from_jax(jnp.tanh)), checks=["layout", "performance"], **FEW)
    assert beside in report.save(tmp_path / "placed.html").read_text()
    assert ("A GPU" in report["performance"].message) == (platform == "gpu"), report
