"""Whatever differs from the last release's names, flags and settings is in the changelog."""

import json
import re

import pytest

import helpers
import surface

RELEASED = json.loads((helpers.ROOT / "tests/released_surface.json").read_text())


def unannounced(then, now, changelog):
    """Lists the differences whose words are not all in backticks in the newest entry."""
    newest = changelog.split("\n## ")[1]
    named = set(re.findall(r"-*\w+(?:\.\w+)*", " ".join(re.findall("`([^`]+)`", newest))))
    added_or_removed = then.keys() ^ now.keys()
    changed = {key for key in then.keys() & now.keys() if then[key] != now[key]}
    return [
        key
        for key in sorted(added_or_removed | changed)
        if key.rpartition(" ")[0]
        not in added_or_removed  # A new function's parameters are its own.
        and not named.issuperset(key.split()[1:])
    ]


def test_the_changelog_names_each_difference_from_the_release():
    changelog = (helpers.ROOT / "CHANGELOG.md").read_text()
    assert unannounced(RELEASED, surface.surface(), changelog) == []


@pytest.mark.parametrize(
    ("now", "entry"),
    [
        ({}, "`data.path`"),
        ({"setting data.path": "."}, "`data.path=.`"),
        ({"setting data.path": "", "command new": True, "command new --flag": 0}, "`new`"),
    ],
)
def test_a_difference_needs_its_name_in_the_newest_entry(now, entry):
    then = {"setting data.path": ""}
    assert unannounced(then, now, f"# Changelog\n## 2\n{entry}\n## 1\n") == []
    assert unannounced(then, now, f"# Changelog\n## 2\ndata.path `data`, new\n## 1\n{entry}")
