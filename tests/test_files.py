"""Private folders, and the rule that only our own unchanged files are replaced."""

import itertools
import os

import pytest

from fedjax_dp import InputError, files

FIRST = {"a.csv": b"1", "tables/b.md": b"2", "stale.svg": b"3"}
SECOND = {"a.csv": b"4", "tables/b.md": b"5", "stale.svg": None, "new.pdf": b"6"}


def write(folder, contents, used_before=False, **options):
    files.Outputs(folder, "report", used_before=used_before).write(contents, **options)


def held(folder):
    paths = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def mode(path):
    return path.stat().st_mode & 0o777


def open_folder(path, *names):
    path.mkdir(parents=True, exist_ok=True)
    path.chmod(0o755)
    for name in names:
        (path / name).touch()
    return path


def test_our_files_are_replaced_or_deleted_and_others_stay(tmp_path):
    write(tmp_path, FIRST)
    (tmp_path / "mine.svg").write_text("mine")
    write(tmp_path, SECOND | {"mine.svg": None})
    assert held(tmp_path) == {
        "a.csv": b"4",
        "tables/b.md": b"5",
        "new.pdf": b"6",
        "mine.svg": b"mine",
    }


@pytest.mark.parametrize("name", SECOND)
def test_a_users_file_is_refused_before_anything_is_written(tmp_path, capsys, name):
    write(tmp_path, FIRST)
    (tmp_path / name).write_text("mine")
    before = held(tmp_path)
    with pytest.raises(InputError, match=f"would overwrite {name} in"):
        write(tmp_path, SECOND, used_before=True)
    assert held(tmp_path) == before
    for _ in range(2):
        write(tmp_path, SECOND, refuse=False)
        assert held(tmp_path) == {k: v for k, v in (SECOND | {name: b"mine"}).items() if v}
        assert name in capsys.readouterr().err


@pytest.mark.parametrize("recorded", [True, False])
def test_a_kill_at_any_write_locks_nothing_and_loses_nothing(tmp_path, monkeypatch, recorded):
    replace = os.replace
    for allowed in itertools.count():
        write(folder := tmp_path / str(allowed), FIRST)
        if not recorded:
            (folder / ".fedjax_dp_report").unlink()
        writes = iter(range(allowed))
        with monkeypatch.context() as patch:
            patch.setattr(files.Path, "replace", lambda a, b, w=writes: (next(w), replace(a, b)))
            try:
                write(folder, SECOND, used_before=True)
                break
            except (StopIteration, RuntimeError):
                pass
        write(folder, dict.fromkeys(SECOND, b"7"), used_before=True)
        assert held(folder).items() >= dict.fromkeys(SECOND, b"7").items()
        assert recorded or set(held(folder).values()) >= set(FIRST.values())
    assert allowed == (5 if recorded else 8)


def test_a_folder_without_a_record_keeps_copies_once(tmp_path):
    write(tmp_path, FIRST)
    (tmp_path / ".fedjax_dp_report").unlink()
    with pytest.raises(InputError, match=r"a\.csv"):
        write(tmp_path, SECOND)
    for contents in (SECOND, FIRST):
        write(tmp_path, contents, used_before=True)
    assert held(tmp_path / "earlier_report_1") == FIRST
    assert not (tmp_path / "earlier_report_2").exists()


def test_a_new_folder_is_private_and_a_users_keeps_its_mode(tmp_path, cache):
    assert mode(files.private_dir(tmp_path / "a/b")) == 0o700
    assert mode(files.private_dir(open_folder(tmp_path / "mine"))) == 0o755
    entry = files.private_dir(files.cache_dir("data") / "entry")
    assert mode(cache) == mode(cache / "data") == mode(entry) == 0o700


@pytest.mark.parametrize("shared", [False, True])
def test_an_open_cache_is_closed_but_not_a_users_folders(cache, shared):
    open_folder(cache)
    open_folder(cache / "features", "0" * 32, "0" * 32 + ".lock")
    if shared:
        open_folder(cache / "data", "photo.png")
    files.cache_dir("data")
    assert mode(cache / "features") == 0o700
    assert mode(cache) == mode(cache / "data") == (0o755 if shared else 0o700)
