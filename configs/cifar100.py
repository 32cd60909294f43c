"""A whitened head on DINOv2 features of CIFAR-100: 500 Pachinko users, a formal epsilon of 8.

    fedjax-dp train --config=cifar100 --workdir=runs/cifar100

This is the run behind the README's figure. The features are extracted once, which takes from 20
minutes to two hours on 2 CPU cores.
"""

from ml_collections import ConfigDict

import fedjax_dp


def get_config() -> ConfigDict:
    config = fedjax_dp.load_config()
    config.algorithm = "whitened"

    config.data.name = "cifar100"
    config.data.partition = "pachinko"
    config.data.num_clients = 500

    config.model.backbone = "dinov2_s"
    config.model.dtype = "bfloat16"
    config.model.resize = "whole"
    config.privacy.paper_delta = True
    return config
