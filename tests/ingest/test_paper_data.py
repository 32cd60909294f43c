"""The paper's three data sets, on synthetic files in their real layouts."""

import hashlib

import numpy as np
import pytest

import fedjax_dp
import helpers
import layouts
from fedjax_dp import InputError
from fedjax_dp.config.loading import resolve
from fedjax_dp.data.dataset import federate, require_releasable
from fedjax_dp.ingest import archives, loading
from fedjax_dp.ingest.readers import paper


@pytest.mark.parametrize("name", ["cifar100", "emnist"])
@pytest.mark.parametrize(
    "write", [layouts.tff_sqlite, layouts.tff_lzma, layouts.tff_hdf5, layouts.tff_archive]
)
def test_tff(tmp_path, cache, write, name):
    store = helpers.store_at(write(tmp_path / "a/b/data", name))
    assert store.labels.names[1] == {"cifar100": "aquarium_fish", "emnist": "1"}[name]
    assert len(store.labels.names) == {"cifar100": 100, "emnist": 62}[name]
    for split, stored in store.splits.items():
        own = [e for e in layouts.tff_examples(name) if e.split == split]
        np.testing.assert_array_equal(np.squeeze(stored.x), [e.pixels for e in own])
        assert stored.y.tolist() == [e.label for e in own]
        assert stored.client.tolist() == [int(e.user) for e in own]
    assert set(store.splits) == {"train", "test"}
    assert not list(cache.rglob("*.h5"))  # Not in the store, and not where the archive pointed.


@pytest.mark.parametrize("kind", ["labels", "fine_grained_labels"])
@pytest.mark.parametrize(
    "write",
    [
        layouts.flair_raw,
        layouts.flair_archives,
        layouts.flair_parquet,
        layouts.flair_hdf5,
        layouts.flair_pfl,
        layouts.flair_ungrouped,
    ],
)
def test_flair(tmp_path, write, kind):
    dataset = helpers.dataset_at(write(tmp_path / "data"), label="" if kind == "labels" else kind)
    items = layouts.flair_items()
    names = sorted({name for _, item in items for name in item[kind]})
    assert (dataset.class_names, dataset.multi_label) == (names, True)
    assert dataset.splits["val"].sizes.tolist() == [2, 2]
    for split in ("train", "val", "test"):
        own = [(e, item) for e, item in items if e.split == split]
        data, rows = dataset.splits[split], np.arange(len(own))
        assert data.y[rows].tolist() == [[name in i[kind] for name in names] for _, i in own]
        assert np.abs(data.x[rows] - np.int16([e.pixels for e, _ in own])).mean() < 6  # JPEG.


@pytest.mark.parametrize(
    ("write", "pattern"),
    [
        (layouts.tff_sqlite, "*.sqlite"),
        (layouts.tff_lzma, "*.lzma"),
        (layouts.tff_hdf5, "*_train.h5"),
        (layouts.tff_archive, "*.bz2"),
        (layouts.flair_hdf5, "*.hdf5"),
        (layouts.flair_archives, "*-01.tar.gz"),
        (layouts.flair_raw, "*.json"),
        (layouts.flair_raw, "*/1003.jpg"),
    ],
)
def test_a_truncated_file_is_named_and_no_cache_is_kept(tmp_path, cache, write, pattern):
    path = write(tmp_path / "data")
    (victim,) = (tmp_path / "data").glob(pattern)
    victim.write_bytes(victim.read_bytes()[: victim.stat().st_size // 2])
    with pytest.raises(InputError, match=victim.name):
        helpers.store_at(path)
    assert not list(cache.glob("data/*/"))


def test_a_missing_flair_image_is_named(tmp_path):
    root = layouts.flair_raw(tmp_path / "data")
    (root / "small_images/1004.jpg").unlink()
    with pytest.raises(InputError, match=r"lists 1004\.jpg, which"):
        helpers.store_at(root)


class Host:
    """Serves `content` with ranges. `cuts` says how many bytes each coming reply delivers."""

    def __init__(self, content, cuts=(), ranges=True):
        self.content, self.cuts, self.ranges, self.starts = content, list(cuts), ranges, []

    def __call__(self, request):
        tag = f'"{hashlib.sha256(self.content).hexdigest()}"'
        resumes = self.ranges and request.headers.get("If-Range") == tag
        start = int(request.headers["Range"][6:-1]) if resumes else 0
        self.starts.append(start)
        body = self.content[start:]
        headers = {"ETag": tag, "Content-Length": len(body)}
        return 206 if start else 200, headers, body[: self.cuts.pop(0) if self.cuts else None]


@pytest.mark.parametrize(("ranges", "starts"), [(True, [0, 300, 500]), (False, [0, 0, 0])])
def test_a_broken_download_carries_on(tmp_path, ranges, starts):
    host = Host(np.random.default_rng(0).bytes(1000), cuts=[300, 200], ranges=ranges)
    with helpers.serving(host) as url:
        sha256 = hashlib.sha256(host.content).hexdigest()
        for _ in range(2):
            assert archives.fetch(f"{url}/a.bin", tmp_path, sha256).read_bytes() == host.content
    assert host.starts == starts


@pytest.mark.parametrize(("later", "start"), [(b"a" * 1000, 400), (b"b" * 1000, 0)])
def test_a_failed_download_resumes_unless_the_file_changed(tmp_path, later, start):
    host = Host(b"a" * 1000, cuts=[400, 0, 0, 0])
    with helpers.serving(host) as url:
        with pytest.raises(InputError, match=r"a\.bin: it ended after 400 of 1,000.*data\.path"):
            archives.fetch(f"{url}/a.bin", tmp_path)
        assert not (tmp_path / "a.bin").exists()
        host.content = later
        assert archives.fetch(f"{url}/a.bin", tmp_path).read_bytes() == later
    assert host.starts[-1] == start


def test_a_wrong_checksum_keeps_nothing(tmp_path):
    with helpers.serving(Host(b"other")) as url, pytest.raises(InputError, match="SHA-256"):
        archives.fetch(f"{url}/a.bin", tmp_path, "0" * 64)
    assert not [path for path in tmp_path.glob("a.bin*") if path.suffix != ".lock"]


@pytest.mark.parametrize(("name", "classes"), [("cifar100", 100), ("emnist", 62), ("flair", 4)])
def test_named_data_sets_download_on_first_use(tmp_path, monkeypatch, name, classes):
    root, requests = tmp_path / "server", []
    if name == "flair":
        served = list(layouts.flair_archives(root).iterdir())
    else:
        served = [layouts.tff_lzma(root, name)]

    def respond(request):
        requests.append(request.path)
        return 200, {}, (root / request.path[1:]).read_bytes()

    with helpers.serving(respond) as url:
        monkeypatch.setitem(paper.DOWNLOADS, name, {f"{url}/{path.name}": "" for path in served})
        config = fedjax_dp.load_config(name, {"data.num_clients": 6})
        for _ in range(2):
            found = fedjax_dp.describe_data(config)
            assert (found["num_classes"], found["train"]["clients"]) == (classes, 6)
    how = resolve(config, {"data.partition": "iid"}).data
    require_releasable(federate(loading.load_store(how), how), how)
    assert len(requests) == len(served)
