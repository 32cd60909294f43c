import numpy as np

import helpers
from fedjax_dp.engine import hardware, memory
from fedjax_dp.engine.hardware import Hardware
from fedjax_dp.engine.packing import Limits
from fedjax_dp.experiment import setup
from fedjax_dp.models import resnet, tuning
from fedjax_dp.models.backbone import Options


def test_blocks_shrink_with_the_memory_down_to_one_lane():
    frozen, params, useful = np.zeros(1000, np.uint8), np.zeros(10, np.uint8), Limits(50, 200)
    assert memory.limits(10**9, frozen, params, 100, useful) == useful
    assert memory.limits(5000, frozen, params, 100, useful) == Limits(25, 10)
    assert memory.limits(500, frozen, params, 100, useful) == Limits(1, 1)


def test_the_layout_follows_the_memory_unless_it_is_overridden(head_config, monkeypatch):
    def lanes(capacity, block_size=0):
        monkeypatch.setattr(Hardware, "capacity", capacity)
        changes = {"privacy.sampling": "full", "engine.block_size": block_size}
        experiment = setup.Experiment(
            setup.checked_config(head_config | changes), helpers.hardware()
        )
        (stage,) = experiment.job([helpers.member(experiment.plan(experiment.config))], 0).stages
        return stage.layout[0].lanes

    assert lanes(10**9) == 60
    assert lanes(10**4) <= 5
    assert lanes(10**4, block_size=30) == 30


def test_rematerialisation_keeps_fewer_activations(resnet_file):
    def kept(remat):
        backbone, _ = resnet.load(resnet_file, Options(64, remat=remat))
        frozen, params, apply = tuning.feature_extractor(backbone, backbone.film, 64)
        return memory.activation_bytes(apply, frozen, params, (64, 64, 3))

    assert 32 * 32 * 64 * 4 < kept(True) < 0.8 * kept(False)


def test_a_cpu_takes_fewer_images_whose_activations_are_large():
    cpu, image = hardware.find("cpu"), (224, 224, 3)
    widths = [cpu.useful_limits(image, 1, mb * 2**20).examples for mb in (15, 100, 175, 1000)]
    assert widths == [8, 2, 1, 1]
