import os
import shutil
import subprocess
import sys

import pytest

import helpers

pytestmark = pytest.mark.slow


def test_the_wheel_is_complete_and_finds_its_configs(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    leave = shutil.ignore_patterns(".*", "build", "runs", "*.egg-info", "__pycache__")
    shutil.copytree(helpers.ROOT, source, ignore=leave)
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source]
    subprocess.run(install, check=True)

    def modules(folder):
        return {path.relative_to(folder).as_posix() for path in folder.rglob("*.py")}

    configs = {f"configs/{name}" for name in modules(source / "configs")}
    assert modules(site / "fedjax_dp") == modules(source / "fedjax_dp") | configs
    assert not (site / "configs").exists()

    # From elsewhere the wheel's package is imported, and from the repository root the checkout's.
    code = "import fedjax_dp as f; f.load_config('quickstart'); print(f.__file__)"
    for folder, home in ((tmp_path, site), (source, source)):
        environment = os.environ | {"PYTHONPATH": str(site)}
        out = subprocess.check_output([sys.executable, "-c", code], cwd=folder, env=environment)
        assert out.decode().startswith(str(home))
