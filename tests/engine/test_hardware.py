"""What is set up differently for a CPU and for each kind of accelerator."""

import os
import shutil
from types import SimpleNamespace

import jax
import pytest

from fedjax_dp.engine import hardware
from fedjax_dp.engine.hardware import Hardware


@pytest.mark.parametrize(
    ("capability", "has_units"), [("7.5", False), ("8.0", True), ("10.0", True)]
)
def test_a_t4_has_no_bfloat16_units(capability, has_units):
    card = SimpleNamespace(platform="gpu", compute_capability=capability)
    assert Hardware((card,)).has_bfloat16_units == has_units


@pytest.mark.parametrize(
    ("has_gpu", "on_images", "arenas"), [(False, True, [1]), (False, False, [0]), (True, True, [])]
)
def test_only_a_cpu_hosts_allocator_is_tuned(monkeypatch, has_gpu, on_images, arenas):
    asked = []
    monkeypatch.setattr(hardware, "_keep_freed_memory", lambda arenas: asked.append(arenas))
    monkeypatch.setattr(shutil, "which", lambda program: has_gpu)
    monkeypatch.setattr(type(jax.config), "values", {"jax_platforms": None})
    monkeypatch.setattr(jax, "local_devices", lambda backend: [None])
    hardware.find(on_images=on_images)
    assert asked == arenas


@pytest.mark.parametrize("given", ["", "--xla_gpu_enable_command_buffer="])
def test_a_gpu_gets_its_loops_in_graphs_unless_the_user_has_chosen(monkeypatch, given):
    monkeypatch.setattr(shutil, "which", lambda program: True)
    monkeypatch.setenv("XLA_FLAGS", given)
    hardware.loop_on_the_gpu()
    assert ("+WHILE" in os.environ["XLA_FLAGS"]) == (not given)
