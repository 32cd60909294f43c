"""A head on ResNet-18 features of CIFAR-100: 500 Pachinko users, a formal epsilon of 8.

fedjax-dp train --config=cifar100 --workdir=runs/cifar100

Expect about 46% test accuracy. On 2 cores, features take 22 minutes once, and training one.
"""

from ml_collections import ConfigDict

import fedjax_dp


def get_config() -> ConfigDict:
    config = fedjax_dp.load_config()
    config.rounds = 400
    config.cohort_size = 100

    config.data.name = "cifar100"
    config.data.partition = "pachinko"
    config.data.num_clients = 500

    config.client.learning_rate = 0.3
    config.client.epochs = 10
    config.client.batch_size = 100

    config.server.learning_rate = 0.06
    config.server.schedule = "linear"
    config.server.eps = 0.01
    config.server.eps_placement = "uncorrected"
    return config
