"""The code that is judged is the code that was asked for."""

import sys
from pathlib import Path

import pytest

import notebook_harness as nh
from notebook_harness.runs import targets
from notebook_harness.runs.request import Request
from tests.runs.projects import PREAMBLE, write, write_specs

pytestmark = pytest.mark.usefixtures("project")

#: Where `model.py` lies, and how `specs.py` reaches its `layer`.
NEIGHBOURS = {
    "at the top": ("model.py", "from model import layer"),
    "inside the layer": ("model.py", "def layer(x):\n    import model\n    return model.layer(x)"),
    "in a package": ("nets/model.py", "from nets.model import layer"),
    "on its own path": ("src/model.py", "import sys\nsys.path.append(__file__[:-8] + 'src')\nfrom model import layer"),
    "through a shared module": ("model.py", "from shared_by_both import layer"),
    "relative": ("model.py", "from .model import layer"),
}


def write_twins(way):
    file, lines = NEIGHBOURS[way]
    write("shared_by_both.py", "from model import layer")
    for name, factor in (("right", 2), ("wrong", 3)):
        write(f"{name}/pkg/{file}", f"def layer(x): return {factor} * x")
        write(f"{name}/pkg/specs.py", f"{PREAMBLE}{lines}\nspec = doubling({name!r}, layer)")
    return ["right/pkg/specs.py", "wrong/pkg/specs.py"]


def outcomes(*texts):
    """Every target is imported before any is validated, as pytest does."""

    def test():
        pass

    (mark,) = nh.parametrize_checks(texts)(test).pytestmark
    return [item.values[0]._report().ok for item in mark.args[1]]


@pytest.mark.parametrize("way", NEIGHBOURS)
def test_in_one_process_each_target_has_its_own_neighbours(way, project, monkeypatch):
    monkeypatch.syspath_prepend(project)
    path = list(sys.path)
    assert outcomes(*write_twins(way)) == [True, False]
    assert sys.path == path
    assert not {"model", "nets", "pkg", "shared_by_both"} & sys.modules.keys()


def test_check_gives_each_file_a_process(run):
    right, wrong = write_twins("inside the layer")
    write("meddles.py", PREAMBLE + "np.meddled = True\nspec = doubling('meddles')")
    write("after.py", PREAMBLE + "spec = doubling('after', lambda x: 2 * x + hasattr(np, 'meddled'))")
    verdicts = [
        line for line in run(["check", right, wrong, "meddles.py", "after.py"]).stdout.split("\n") if ": 1 " in line
    ]
    assert [line.partition(":")[0] for line in verdicts] == [
        "right is ok",
        "wrong is NOT OK",
        "meddles is ok",
        "after is ok",
    ]


def test_the_callers_own_module_is_neither_used_nor_replaced(project, monkeypatch):
    write("own/model.py", "def layer(x): return 2 * x")
    monkeypatch.syspath_prepend(project / "own")
    own = __import__("model")
    try:
        assert outcomes(write_twins("at the top")[1]) == [False]
        assert sys.modules["model"] is own
    finally:
        del sys.modules["model"]


def test_a_neighbour_is_imported_again_after_an_edit():
    right, _ = write_twins("at the top")
    assert Request(right).validate().ok
    write("right/pkg/model.py", "def layer(x): return 3 * x")
    assert not Request(right).validate().ok


def test_a_file_in_a_package_imports_from_above_it():
    write("src/nets/__init__.py", "FACTOR = 2")
    write("src/nets/tests/__init__.py", "")
    write("src/nets/tests/a.py", PREAMBLE + "from .. import FACTOR\nspec = doubling('a', lambda x: FACTOR * x)")
    write("src/nets/tests/b.py", PREAMBLE + "from nets import FACTOR\nspec = doubling('b', lambda x: FACTOR * x)")
    assert outcomes("src/nets/tests/a.py", "src/nets/tests/b.py") == [True, True]


@pytest.mark.parametrize(
    "holder",
    [
        "{'key': {'deeper': (b,)}}",
        "[[[b]], 7, 'text']",
        "{b}",
        "{1: b}.values()",
        "collections.deque([b])",
        "types.SimpleNamespace(spec=b)",
        "type('Suite', (), {'specs': [b]})",
        "(spec for spec in [b])",
        "map(lambda spec: spec, [b])",
        "{b: 'a note'}",
        "{1: b}.items()",
        "zip([b], [1])",
        "iter([b])",
        "(lambda spec: (yield spec))(b)",
        "{'key': [(spec for spec in [b])]}",
        "np.array([b], object)",
        "collections.UserList([b])",
        "[__import__('holders').Case(b)]",
        "[b]\nheld.append(held)",
    ],
)
def test_a_spec_is_found_however_it_is_held(holder):
    lines = (
        f"import collections, types\na = doubling('a')\nb = doubling('b')\nheld = {holder}\nb, spare = 0, b\ndel spare"
    )
    write("layers.py", PREAMBLE + lines)
    write("holders.py", "import dataclasses\n@dataclasses.dataclass(slots=True)\nclass Case: spec: object")
    assert [target.text for target in targets.resolve("layers.py")] == ["layers.py:a", "layers.py:b"]
    assert [target.text for target in targets.resolve("layers.py:held")] == ["layers.py:b"]


def test_a_generator_is_run_only_if_it_may_give_specs():
    makers = "def make():\n    yield doubling('a')\ndef load():\n    yield np.load('missing.npy')\n"
    write(
        "layers.py", f"{PREAMBLE}{makers}specs, data, numbers = make(), load(), iter([1, 2])\ntake = numbers.__next__"
    )
    module, *_ = targets.import_home("layers.py")
    assert list(targets.collect(module, targets.AnySpec)) == ["specs"]
    assert module.take() == 1


def test_a_name_may_end_with_a_colon():
    write_specs("layers.py", **{"step 1:": 2})
    assert [target.spec.name for target in targets.resolve("layers.py:step 1:")] == ["step 1:"]


def test_a_suffix_in_capitals_is_a_python_file_too():
    write_specs("LAYERS.PY", a=2)
    assert [target.text for target in targets.resolve("LAYERS.PY")] == ["LAYERS.PY:a"]


def test_a_key_tells_apart_specs_of_one_name_and_other_generators_are_left_whole():
    lines = "specs = {k: nh.Spec(np.sin, [(3,)]) for k in ('small', 'large')}\nnumbers = (n for n in range(3))"
    write("layers.py", PREAMBLE + lines)
    assert [target.spec.name for target in targets.resolve("layers.py")] == ["small", "large"]
    module, *_ = targets.import_home("layers.py")
    targets.collect(module, nh.Spec)
    assert list(module.numbers) == [0, 1, 2]


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("", "is empty"),
        ("  ", "is empty"),
        ("layers.py:", "is empty"),
        ("study.ipynb", "%validate spec"),
        ("nets", "is a folder. Give the files that hold specs, such as: nets/specs.py"),
        ("nets/", "such as: nets/specs.py"),
        (".", "such as: layers.py"),
        ("nets/specs", "Give nets/specs.py"),
        ("k.cu", "nh.Kernel"),
        ("builtin:glue", "Did you mean 'gelu'"),
    ],
)
def test_what_cannot_be_a_target_says_what_to_type(target, message):
    write_specs("layers.py", a=2)
    write_specs("nets/specs.py", a=2)
    with pytest.raises(nh.UsageError, match=message):
        targets.resolve(target)


@pytest.mark.parametrize("command", ["check", "report", "list", "tune", "nightly --out out"])
def test_an_empty_target_never_means_every_built_in(run, command):
    done = run([*command.split(), ""])
    assert (done.exit_code, "is empty" in done.stderr) == (2, True)


def test_an_empty_list_of_targets_in_the_settings_is_refused(run):
    write("pyproject.toml", '[tool.notebook-harness]\ntargets = []\nout = "out"')
    assert "not empty" in run("nightly").stderr


def test_a_built_in_does_not_stand_in_for_a_file_of_its_name(run):
    write_specs("gelu.py", mine=3)
    assert "Give gelu.py or builtin:gelu" in run("list gelu").stderr
    assert run("list builtin:gelu").stdout.startswith("gelu ")


SAME_STATUS = """
import asyncio, dataclasses
from notebook_harness.checks import CHECKS
from notebook_harness.runs import request

async def twice(x):
    from beside_the_caller import FACTOR
    return FACTOR * x

def failing(_):
    raise ArithmeticError("not finite")

def mistaken(spec, *others, run=request.run):
    if spec.name == "mistake":
        raise nh.UsageError("a mistake that shows late")
    return run(spec, *others)

CHECKS["training"], request.run = dataclasses.replace(CHECKS["training"], run=failing), mistaken
waits = doubling("waits", lambda x: asyncio.run(twice(x)))
trains = dataclasses.replace(doubling("trains"), checks=None)
mistake = doubling("mistake")
"""


@pytest.mark.parametrize(("name", "status"), [("waits", 0), ("trains", 1), ("mistake", 2)])
def test_check_and_report_give_the_same_exit_status(run, name, status):
    write("beside_the_caller.py", "FACTOR = 2")
    write("specs/layers.py", PREAMBLE + SAME_STATUS)
    assert [run(f"{command} specs/layers.py:{name}").exit_code for command in ("check", "report")] == [status] * 2
    assert Path(f"reports/{name}.html").exists()
