"""Finished runs that tests share, runs whose scores a test sets, and a report's page as parsed."""

import html.parser
import json

import pytest

import fedjax_dp
import helpers
from fedjax_dp import files
from fedjax_dp.config.loading import resolve
from fedjax_dp.reporting import figures
from fedjax_dp.storage import export, migrate


class SharedRuns:
    """Trains a run on 60 users when it is first asked for. Copy it before you change it."""

    def __init__(self, folder):
        data = helpers.save_npz(folder / "patients.npz", helpers.feature_arrays())
        self.folder, self.changes = folder, {}
        self.config = {"data.path": data, "model.backbone": "none", "engine.num_devices": 1}
        self.config |= {"rounds": 4, "cohort_size": 15}

    def __call__(self, name, changes=None):
        if name not in self.changes:
            fedjax_dp.train(self.config | (changes or {}), self.folder / name)
        assert self.changes.setdefault(name, changes) == changes, f"{name} names another run"
        return self.folder / name


_SHARED = {}  # A fixture is made anew for each module that imports it.


@pytest.fixture(scope="session")
def shared_runs(tmp_path_factory):
    if not _SHARED:
        _SHARED["runs"] = SharedRuns(tmp_path_factory.mktemp("runs"))
    return _SHARED["runs"]


@pytest.fixture(autouse=True)
def without_pdfs(monkeypatch):
    """PDFs take a third of a report's time. test_paper.py checks a real report's PDFs."""
    monkeypatch.setattr(figures, "pdfs", lambda drawn: [b"%PDF"] * len(drawn))


class Page(html.parser.HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed((folder / "report.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.text += data


def edit(folder, name, changes):
    """Merges nested `changes` into one of a run's JSON files."""

    def merged(old, new):
        both = isinstance(old, dict) and isinstance(new, dict)
        return old | {key: merged(old.get(key), new[key]) for key in new} if both else new

    path = folder / f"{name}.json"
    files.write_json(path, merged(files.read_json(path), changes))


def fake_run(folder, changes, test, val=None, curve=()):
    loaded = fedjax_dp.load_config({"data.name": "digits", "seed": 0}, changes)
    epsilon, sent = loaded.privacy.epsilon, 100 ** len(loaded.model.tune)
    privacy = {"epsilon": epsilon, "delta": 1e-5, "noise_multiplier": 1, "adjacency": "replace"}
    privacy |= {"guarantee": "formal" if epsilon < 99 else "none"}
    stage = {"name": "fedopt", "sampling": "full", "rounds": 1, "applied_noise_multiplier": 1}
    stage |= {"share": 1, "sampling_rate": 1, "noise_multiplier": 1, "aggregator": "independent"}
    privacy |= {"population": 500, "trust": "central"}
    privacy |= {"stages": [stage | {"cohort_size": loaded.cohort_size}]}
    traffic = {"parameters": sent, "upload_bytes": 4 * sent, "total_upload_bytes": 0}
    summary = {"privacy": privacy, "communication": traffic, "breakdown": {}, "kept_round": 1}
    summary |= {"test": test if isinstance(test, dict) else {"accuracy": test}}
    summary |= {"val": val if isinstance(val, dict) else {"accuracy": val}} if val else {}
    record = {key: {} for key in ("contents", "noise_multipliers", "placement", "layouts")}
    folder.mkdir()
    model = {"model": {}, "class_names": list("abcd"), "multi_label": False, "weights_digest": ""}
    export.save_model(folder / "model.safetensors", {}, model)
    files.write_json(folder / "config.json", loaded.to_dict())
    record["settings"] = resolve(loaded).defining()
    for name, content in (("run", record), ("summary", summary)):
        files.write_json(
            folder / f"{name}.json", content | {"format_version": migrate.FORMAT_VERSION}
        )
    for done, score in enumerate(curve, 1):
        measured = {"cohort_size": loaded.cohort_size, "val": {"accuracy": score}}
        row = {"round": done, "guarantee": privacy["guarantee"], "unprotected": measured}
        with (folder / "metrics.jsonl").open("a") as file:
            print(json.dumps(row), file=file)
    return folder
