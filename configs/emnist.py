"""FiLM of ResNet-18 on federated EMNIST: 3,400 writers, 62 classes, a formal epsilon of 8.

    fedjax-dp train --config=emnist --workdir=runs/emnist

These settings are untuned: they have not been run on the real data.
"""

from ml_collections import ConfigDict

import fedjax_dp


def get_config() -> ConfigDict:
    config = fedjax_dp.load_config()
    config.rounds = 500
    config.cohort_size = 100
    config.data.name = "emnist"

    config.model.tune = "film"
    config.model.image_size = 64

    config.client.batch_size = 100
    config.server.schedule = "linear"
    config.privacy.paper_delta = True
    return config
