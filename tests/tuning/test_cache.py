import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import notebook_harness as nh
from notebook_harness.tuning import search
from notebook_harness.tuning.fingerprint import fingerprint

#: Notes each launch in a file, and dies during the launch that its argument names.
SCRIPT = """
import os, signal, sys
import numpy as np
import notebook_harness as nh
from notebook_harness.tuning.search import Searcher

launch = nh.Kernel.__call__
def noted(kernel, *arguments, block, **keywords):
    if block[0] == int(sys.argv[1]):
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
    launch(kernel, *arguments, block=block, **keywords)
    with open("launches", "a") as file:
        print(block[0], file=file)
nh.Kernel.__call__ = noted

class Total(nh.OutputObserver):
    def observe(self, expected, outputs):
        return {"total": np.sum(outputs["y"])}

x = np.arange(100, dtype=np.float32)
found = Searcher(nh.Tuning(
    nh.Kernel("scale.cu", "scale"), [nh.empty(100), x, 100], {"THREADS": range(1, 11)}, block="THREADS", size="n",
    expected={"y": lambda x: 3 * x}, observers=[Total()], cache="cache.sqlite", validation=False,
)).run()
print(__import__("json").dumps(found.records()))
"""


def test_a_killed_search_resumes_with_nothing_repeated_or_lost(scaling, tmp_path):
    (tmp_path / "search.py").write_text(SCRIPT)

    def run(fatal):
        return subprocess.run([sys.executable, "search.py", fatal], cwd=tmp_path, capture_output=True, text=True)

    assert run("6").returncode != 0
    assert (tmp_path / "launches").read_text().split() == ["1", "2", "3", "4", "5"]
    rows = json.loads(run("0").stdout)
    assert (tmp_path / "launches").read_text().split() == [str(threads) for threads in range(1, 11)]
    assert [row["cached"] for row in rows] == [True] * 5 + [False] * 5
    assert {(row["status"], row["bytes_moved"], row["total"]) for row in rows} == {("ok", 800, 14850)}


def test_cached_rows_equal_measured_ones_and_derived_metrics_are_fresh(scaling, launches):
    tuning = scaling({"FAULT": [0, 1, 2, 3]}, derived={"cost": "bytes_moved"})
    first, count = nh.tune(tuning), len(launches)
    again = nh.tune(tuning, derived={"cost": lambda row: 2 * row["bytes_moved"]}, budget=1)
    assert len(launches) == count
    assert again.cached.all()
    assert again.drop(columns=["cached", "cost"]).equals(first.drop(columns=["cached", "cost"]))
    assert again.cost[0] == 2 * first.cost[0] == 1600


def test_an_edited_kernel_or_header_is_never_served_old_numbers(scaling, tmp_path):
    source, header = tmp_path / "scale.cu", tmp_path / "factor.cuh"
    tuning = scaling({"FAULT": [0]})
    assert nh.tune(tuning).status[0] == "ok"
    header.write_text("#define FACTOR 4.f\n")
    source.write_text('#include "factor.cuh"\n' + source.read_text().replace(": 3.f", ": FACTOR"))
    assert nh.tune(tuning).status[0] == "wrong result"
    header.write_text("#define FACTOR 3.0f\n")
    assert nh.tune(tuning).status[0] == "ok"


def test_an_edit_during_the_search_is_not_stored(scaling, tmp_path, monkeypatch):
    source, measure = tmp_path / "scale.cu", search.measure
    original = source.read_text()

    def edit_then_measure(*arguments):
        source.write_text(original.replace(": 3.f", ": 40.f"))
        return measure(*arguments)

    with monkeypatch.context() as patched:
        patched.setattr(search, "measure", edit_then_measure)
        with pytest.raises(nh.UsageError, match="edited during the search"):
            nh.tune(scaling({"FAULT": [0]}))
    source.write_text(original)
    assert nh.tune(scaling({"FAULT": [0]})).status[0] == "ok"


def test_other_inputs_answers_launches_or_versions_are_measured_afresh(scaling, monkeypatch):
    tuning = scaling({"FAULT": [0]})
    assert [nh.tune(tuning).cached[0] for _ in range(2)] == [False, True]
    for changed in (
        scaling({"FAULT": [0]}, np.ones(100)),
        replace(tuning, expected={"y": lambda x: 4 * x}),
        replace(tuning, block=64),
        replace(tuning, tolerance=2),
        replace(tuning, precision="tf32"),
    ):
        assert not nh.tune(changed).cached[0]
    monkeypatch.setattr(search.platform, "python_version", lambda: "4.0")
    assert not nh.tune(tuning).cached[0]


def test_a_changed_observer_looks_again(scaling):
    tuning = scaling({"FAULT": [0]})
    found = [nh.tune(tuning, metric=lambda a, b, factor=factor: factor * a.size) for factor in (1, 2)]
    assert [(results.error[0], results.cached[0]) for results in found] == [(100, False), (200, True)]


@pytest.mark.parametrize(
    "source",
    [
        "def thing(): return {}",
        "LIMIT = {}\ndef helper(): return [LIMIT for _ in range(2)]\ndef thing(): return helper() + thing()",
        "import functools\n@functools.cache\ndef thing(): return {}",
        "from numpy import exp, median\nfrom math import sqrt\nthing = lambda x: sqrt(median(exp(x[..., {}])))",
        "import dataclasses\n@dataclasses.dataclass\nclass Own:\n  limit: int\nthing = Own({})",
        "thing = (lambda held: lambda: held)({})",
        "class Base:\n  limit = {}\nclass Own(Base): pass\nthing = Own()",
        "class Own:\n  @staticmethod\n  def f(): return {}\nthing = Own()",
        "import numpy as np\nthing = np.zeros(10000)\nthing[5000] = {}",
        "import types\nthing = types.SimpleNamespace(a=__import__('numpy').zeros(10000))\nthing.a[5000] = {}",
    ],
)
def test_a_fingerprint_follows_what_code_depends_on(source):
    def of(value):
        exec(source.format(value), namespace := {"__name__": "__main__"})
        return fingerprint(namespace["thing"])

    assert of(1) == of(1) != of(2)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b'{"cache": {}}',
        lambda content: b"\n",
        lambda content: content[: len(content) // 2],
        lambda content: content.replace(b'"bytes_moved": 800', b'"bytes_moved": 100'),
        lambda content: content.replace(b'"ok"', b'"\xff\xfe"'),
        lambda content: content[:4096] + bytes(len(content) - 4096),
    ],
    ids=["foreign", "one byte", "cut short", "a changed digit", "no text", "zeroed"],
)
def test_a_damaged_cache_is_named_and_left_as_it_is(scaling, damage):
    tuning = scaling({"FAULT": [0]})
    nh.tune(tuning)
    tuning.cache.write_bytes(damaged := damage(tuning.cache.read_bytes()))
    with pytest.raises(nh.UsageError, match=r"cache\.sqlite is damaged, or is no tuning cache .* Delete it"):
        nh.tune(tuning)
    assert tuning.cache.read_bytes() == damaged


def test_a_later_format_or_an_unusable_path_is_named(scaling, tmp_path):
    tuning = scaling({"FAULT": [0]})
    nh.tune(tuning)
    with closing(sqlite3.connect(tuning.cache)) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(nh.UsageError, match="has format 99: upgrade"):
        nh.tune(tuning)
    with pytest.raises(nh.UsageError, match="can't be used"):
        nh.tune(tuning, cache=tmp_path)


def test_a_strategy_takes_its_costs_from_the_cache(scaling, tmp_path, launches):
    tunings = {"wide": scaling({"REAL": ["double"]}), "narrow": scaling({"REAL": ["half", "float"]}, budget=1e-5)}
    implementations = [nh.Implementation(name, lambda x: 3 * x, target="cuda") for name in tunings]

    def choice(size=100, column="bytes_moved"):
        return nh.Strategy(implementations, costs=nh.cached_costs(tunings, column)).choose(np.ones(size))

    assert choice().name == "wide"
    assert not launches
    for tuning in tunings.values():
        nh.tune(tuning)
    assert choice().name == "narrow"
    assert "narrow 800" in choice().reason
    assert "priority" in choice(size=7).reason
    assert "priority" in choice(column="time_ms").reason
    (tmp_path / "scale.cu").write_text((tmp_path / "scale.cu").read_text() + "\n// edited")
    assert "priority" in choice().reason
