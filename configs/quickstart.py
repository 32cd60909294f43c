"""FiLM and head of ResNet-18 on scikit-learn's digits: 360 users of about 4 images, epsilon 8.

fedjax-dp train --config=quickstart --workdir=runs/quickstart

Expect about 87% test accuracy, give or take 2 points of noise, in under a minute on 2 cores.
"""

from ml_collections import ConfigDict

import fedjax_dp


def get_config() -> ConfigDict:
    config = fedjax_dp.load_config()
    config.rounds = 40
    config.cohort_size = 90

    config.data.name = "digits"
    config.data.partition = "iid"
    config.data.num_clients = 360

    config.model.tune = "film"
    config.model.image_size = 32

    # One gradient per user, and a bound so low that every gradient is scaled down to it.
    config.client.learning_rate = 1.0
    config.privacy.clip = 0.01
    config.privacy.clip_quantile = 0.0
    config.privacy.epsilon = 8.0

    config.server.learning_rate = 0.03
    config.server.schedule = "linear"
    return config
