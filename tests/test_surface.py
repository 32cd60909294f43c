"""A program written against a release keeps working. Only ever add to released_surface.json."""

import json

import pytest

import fedjax_dp
import helpers
import surface

RELEASED = json.loads((helpers.ROOT / "tests/released_surface.json").read_text())


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_name_keeps_its_parameters_and_new_ones_are_optional(name):
    then, now = RELEASED["names"][name], surface.names()[name]
    assert [each for each in then if each not in now] == []
    if name.endswith("Error"):
        return
    positional = [each for each in then if each[1] != "KEYWORD_ONLY"]
    assert now[: len(positional)] == positional
    assert "required" not in [each[2] for each in now if each not in then]


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_a_command_keeps_its_flags_and_requires_no_more(command):
    then, now = RELEASED["flags"][command], surface.flags()[command]
    assert then.keys() <= now.keys()
    assert [flag for flag, required in now.items() if required and not then.get(flag)] == []


def test_config_keys_keep_their_defaults_and_choices():
    assert RELEASED["settings"].items() <= surface.settings().items()
    for key, choices in RELEASED["choices"].items():
        for choice in choices:
            assert surface.settings(fedjax_dp.load_config({key: choice}).to_dict())[key] == choice


@pytest.mark.parametrize("name", RELEASED["configs"])
def test_a_named_config_is_still_there(name):
    assert fedjax_dp.load_config(name).rounds > 0
