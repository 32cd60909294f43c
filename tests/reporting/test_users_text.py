"""Class names, user ids and run names stay text, from the data to every report."""

import csv
import json
import shutil

import numpy as np

import helpers
from fedjax_dp.cli import main
from reports import Page
from reports import without_pdfs as without_pdfs

NAMES = ["<script>alert(1)<", "=SUM(A1)", "$\\input{x}$ & 5% _|_", "$(touch x);'\""]
RUN = "=1+1 <img src=x onerror=y> $(touch x) & 5%"


def test_from_the_data_to_the_reports(head_config, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    arrays = helpers.feature_arrays(classes=4)
    arrays |= {f"{s}_y": np.array(NAMES)[arrays[f"{s}_y"]] for s in ("train", "test")}
    arrays["train_client"] = [f"{NAMES[i % 4]}{i}" for i in arrays["train_client"]]
    data = helpers.save_npz(tmp_path / "a.npz", arrays)
    for run, name in ((RUN, f"{RUN}.npz"), ("plain", "=\\input{x}.npz")):
        flags = helpers.flags(head_config | {"data.path": shutil.copy(data, name)})
        assert main(["train", *flags, f"--workdir={run}"]) == 0
    capsys.readouterr()
    assert main(["report", RUN, "plain", "--out=."]) == 0
    assert capsys.readouterr().out.splitlines()[1].endswith(f"data={RUN}.npz")

    for page in (Page(tmp_path / RUN), Page(tmp_path)):
        assert RUN in page.text
        assert not set(page.tags) & {"script", "img"}
    for table in (tmp_path / "results.csv", *tmp_path.glob("tables/*.csv")):
        cells = [cell for row in csv.reader(table.read_text().splitlines()) for cell in row]
        assert not [cell for cell in cells if cell.startswith("=")]
    assert f"'{RUN}" in (tmp_path / "results.csv").read_text()
    latex = (tmp_path / "tables/by_model.tex").read_text()
    assert r"\$(touch x) \& 5\%" in latex and r"\input" not in latex

    np.save("x.npy", arrays["test_x"][:4])
    capsys.readouterr()
    assert main(["predict", RUN, "x.npy", "--json"]) == 0
    assert [each["label"] for each in json.loads(capsys.readouterr().out)] == NAMES
    assert not (tmp_path / "x").exists()
