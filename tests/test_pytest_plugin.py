import subprocess
import sys
from xml.etree import ElementTree

import pytest

import notebook_harness as nh

TESTS = """
import numpy as np, notebook_harness as nh

options = dict(reference=lambda x: x, checks=["reference", "gpu"])
specs = [
    nh.Spec(lambda x: x + 0, [("batch",)], name="good", **options),
    nh.Spec(lambda x: x + 1, [("batch",)], name="wrong", **options),
    nh.Spec(lambda x: x + 1, [("batch",)], name="known", expect={"reference": "off by one"}, **options),
    nh.Spec(lambda x: x + 0, [("batch",)], name="mended", expect={"reference": "off by one"}, **options),
]

@nh.parametrize_checks(specs)
def test_called(spec, check, tmp_path):
    assert check().check == check.name and spec is check.spec

class TestClass:
    @nh.parametrize_checks(specs[1])
    def test_forgotten(self):
        pass
"""


def test_each_check_is_a_test_with_pytests_own_outcome(tmp_path):
    (tmp_path / "test_layers.py").write_text(TESTS)
    words = [sys.executable, "-m", "pytest", "--junitxml", "out.xml"]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    cases = {case.get("name"): case for case in ElementTree.parse(tmp_path / "out.xml").iter("testcase")}
    assert "2 failed, 2 passed, 5 skipped, 1 xfailed, 1 warning" in done.stdout
    for name in ("test_called[wrong-reference]", "test_forgotten[wrong-reference]"):
        assert cases[name].find("failure").text.startswith("wrong: reference  FAILED")
        assert "smallest failing case" in cases[name].find("failure").text
    assert cases["test_called[known-reference]"].find("skipped").attrib == {
        "type": "pytest.xfail",
        "message": "off by one",
    }
    assert "no kernel" in cases["test_called[good-gpu]"].find("skipped").get("message")
    assert "mended: reference is listed in expect=, but it passed" in done.stdout


@pytest.mark.parametrize(("specs", "message"), [([], "no spec"), ([abs], "takes nh.Spec"), (abs, "needs the specs")])
def test_a_mistake_shows_at_collection(specs, message):
    with pytest.raises(nh.UsageError, match=message):
        nh.parametrize_checks(specs)
