"""Each notebook from its first cell to its last, with random weights and little synthetic data."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

import fedjax_dp
import helpers
import layouts

pytestmark = pytest.mark.slow

NAMES = sorted(path.stem for path in (helpers.ROOT / "notebooks").glob("*.ipynb"))
WITH_RUNS = [name for name in NAMES if name != "own_model"]
DRIVE = """
import os

def mount(mountpoint):
    os.mkdir(mountpoint)
    os.symlink(os.environ["MY_DRIVE"], os.path.join(mountpoint, "MyDrive"))
"""


def small(name, weights, tmp_path):
    """The code that follows the cell of parameters."""
    arrays = helpers.image_arrays(users=40)
    data = helpers.save_npz(tmp_path / "a.npz", arrays | {"train_coarse": arrays["train_y"] // 2})
    changes = {"model.weights": str(weights), "model.image_size": 8, "rounds": 2}
    if name == "paper_cifar100":
        changes |= {"data": {"path": data, "num_clients": 40, "val_clients": 5}}
        changes |= {"cohort_size": 2, "privacy.noise_cohort_size": 10, "model.tune": "head"}
        changes |= {"sweep.private_rates": "0.5"}
    grid = {"privacy.epsilon": [2, 8], "server.learning_rate": [0.01]}
    return f"CHANGES |= {changes!r}; DATA, GRID, SEEDS = {data!r}, {grid!r}, [0]"


class Runtime:
    """An environment that borrows $NOTEBOOK_PYTHON's packages, or this one's, and installs its own.

    As in Colab, the kernel has imported NumPy before the first cell, and Drive can be mounted.
    """

    def __init__(self, root, monkeypatch):
        self.root, self.python = root, root / "env/bin/python"
        lender = os.environ.get("NOTEBOOK_PYTHON", sys.executable)
        subprocess.run([lender, "-m", "venv", "--without-pip", root / "env"], check=True)
        (self.site,) = root.glob("env/lib/*/site-packages")
        packages = "import sysconfig; print(sysconfig.get_path('purelib'))"
        (self.site / "borrowed.pth").write_bytes(subprocess.check_output([lender, "-c", packages]))
        layouts.put(self.site / "google/colab/drive.py", DRIVE.encode())
        command = [str(self.python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        spec = {"argv": command, "display_name": "own", "language": "python"}
        layouts.put(root / "env/kernels/own/kernel.json", json.dumps(spec).encode())
        leave = shutil.ignore_patterns(".*", "build", "runs", "*.egg-info", "__pycache__")
        shutil.copytree(helpers.ROOT, root / "checkout", ignore=leave)
        monkeypatch.setenv("JUPYTER_PATH", str(root / "env"))
        # Our flags suit this JAX, and another one aborts on any that it does not know.
        monkeypatch.setenv("XLA_FLAGS", helpers.XLA_FLAGS if lender == sys.executable else "")
        monkeypatch.setenv("MY_DRIVE", str(root / "my drive"))
        monkeypatch.delenv("PYTHONPATH", raising=False)

    def run(self, notebook, folder="checkout/notebooks", loaded="numpy"):
        """In a new kernel. Returns all that the cells printed or showed."""
        import nbclient
        import nbformat

        (self.root / folder).mkdir(exist_ok=True)
        cells = [nbformat.v4.new_code_cell(f"import {loaded}"), *notebook.cells]
        where = {"metadata": {"path": str(self.root / folder)}}
        client = nbclient.NotebookClient(
            nbformat.v4.new_notebook(cells=cells), kernel_name="own", timeout=900, resources=where
        )
        return json.dumps([cell.get("outputs") for cell in client.execute().cells])


def read(name):
    import nbformat  # Not in the test extra, with which this file is collected too.

    return nbformat.read(helpers.ROOT / f"notebooks/{name}.ipynb", as_version=4)


def cell_with(text, notebook):
    (cell,) = (c for c in notebook.cells if c.cell_type == "code" and text in c.source)
    return cell


def fill_in(notebook, name, value):
    """As Colab's form does."""
    cell = cell_with(f"\n{name} = ", notebook)
    cell.source = re.sub(rf"(?m)^{name} = .*(?=  # @param)", f"{name} = {value!r}", cell.source)


def test_the_notebooks_begin_alike():
    """All install the project in one way, and those that keep runs find their folder in one way."""
    assert len({read(name).cells[1].source for name in NAMES}) == 1
    assert len({read(name).cells[2].source for name in WITH_RUNS}) == 1


def test_the_notebook_of_your_own_model_learns_the_digits(tmp_path, monkeypatch):
    shown = Runtime(tmp_path, monkeypatch).run(read("own_model"))
    accuracy, epsilon = re.search(r"Round 60: accuracy ([\d.]+)%, epsilon ([\d.]+)", shown).groups()
    assert float(accuracy) > 80 and epsilon == "8.00"
    assert "Fit for release: True" in shown and "image/png" in shown


@pytest.mark.parametrize("name", WITH_RUNS)
def test_a_notebook_runs(name, tmp_path, resnet_file, monkeypatch):
    runtime, notebook = Runtime(tmp_path, monkeypatch), read(name)
    code = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
    assert set(re.findall(r"fedjax_dp\.(\w+)", code)) <= set(fedjax_dp.__all__)
    cell_with("WORKDIR = ", notebook).source += "\n" + small(name, resnet_file, tmp_path)
    shown = runtime.run(notebook)
    assert "Found 1 x cpu" in shown and "<svg" in shown
    assert ("Users in the deployment" in shown) == ("forecast(" in code)
    assert ("Fit for release: True" in shown) == (name == "first_private_run")
    assert (runtime.site / "fedjax_dp/__init__.py").exists()
    assert not [name for name in ("jax", "jaxlib", "numpy") if (runtime.site / name).exists()]


@pytest.mark.thorough
def test_one_restart_and_then_a_run_on_drive_outlasts_the_runtime(
    head_config, tmp_path, monkeypatch
):
    """The runtime has loaded a package that is too old. With Colab's Python, that is its JAX."""
    from nbclient.exceptions import CellExecutionError

    runtime, notebook = Runtime(tmp_path, monkeypatch), read("first_private_run")
    old, version = ("jax", "0.7.2") if "NOTEBOOK_PYTHON" in os.environ else ("tabulate", "0.9.0")
    subprocess.run([runtime.python, "-m", "pip", "install", "-q", f"{old}=={version}"], check=True)
    fill_in(notebook, "SOURCE", str(tmp_path / "checkout"))
    fill_in(notebook, "USE_DRIVE", True)
    with pytest.raises(CellExecutionError, match=f"Restarting to load the new .*{old}"):
        runtime.run(notebook, "first runtime", loaded=f"numpy, {old}")

    del head_config["seed"]
    changes = head_config | {"data.name": "", "data.num_clients": 60, "model.tune": "head"}
    changes |= {"data.user_ids": "as_given", "checkpoint_every": 2}
    cell_with("WORKDIR = ", notebook).source += f"\nCHANGES = {changes!r}"
    config = fedjax_dp.load_config("quickstart", changes)  # An earlier runtime was cut off in it.
    helpers.interrupted(config, tmp_path / "my drive/fedjax_dp/cpu/first", monkeypatch, after=5)
    assert "Resuming after round 4" in runtime.run(notebook, "second runtime", f"numpy, {old}")
    assert (tmp_path / "my drive/fedjax_dp/cpu/first/model.safetensors").exists()
