"""Each notebook from its first cell to its last, with random weights and little synthetic data."""

import json
import re
import shutil
import sysconfig
import venv

import pytest

import fedjax_dp
import helpers
import layouts

pytestmark = pytest.mark.slow

NOTEBOOKS = sorted((helpers.ROOT / "notebooks").glob("*.ipynb"))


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


def own_kernel(env):
    """The first cell really installs, into an environment that borrows this one's packages."""
    venv.create(env, symlinks=True)
    (site,) = env.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    command = [f"{env}/bin/python", "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec = {"argv": command, "display_name": "own", "language": "python"}
    layouts.put(env / "kernels/own/kernel.json", json.dumps(spec).encode())
    return site


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs(path, tmp_path, resnet_file, monkeypatch):
    import nbclient
    import nbformat  # Not in the test extra, with which this file is collected too.

    checkout = tmp_path / "checkout"
    leave = shutil.ignore_patterns(".*", "build", "runs", "*.egg-info", "__pycache__")
    shutil.copytree(helpers.ROOT, checkout, ignore=leave)
    site = own_kernel(tmp_path / "env")
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "env"))
    monkeypatch.setenv("XLA_FLAGS", helpers.XLA_FLAGS)

    notebook = nbformat.read(path, as_version=4)
    code = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
    assert set(re.findall(r"fedjax_dp\.(\w+)", code)) <= set(fedjax_dp.__all__)
    (cell,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    cell.source += "\n" + small(path.stem, resnet_file, tmp_path)
    where = {"metadata": {"path": str(checkout / "notebooks")}}
    nbclient.NotebookClient(notebook, kernel_name="own", timeout=900, resources=where).execute()

    assert (site / "fedjax_dp/__init__.py").exists()
    outputs = [out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", ())]
    assert any("<svg" in output.get("text/html", "") for output in outputs)
