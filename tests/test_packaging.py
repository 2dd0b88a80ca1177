import os
import subprocess
import sys
import zipfile

import notebook_harness as nh


def test_the_wheel_alone_writes_a_report(root, tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, root]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")

    def python(*arguments):
        environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=environment, text=True)

    assert python("-c", "from notebook_harness.files import shipped; print(shipped('kernels'))").startswith(
        str(tmp_path)
    )
    python("-m", "notebook_harness", "report", "gelu", "--checks", "reference")
    assert nh.Report.load(tmp_path / "reports" / "gelu.json").ok
