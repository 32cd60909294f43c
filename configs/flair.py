"""A head on ResNet-18 features of FLAIR: 41,131 users, 17 labels, a formal epsilon of 2.

    fedjax-dp train --config=flair --workdir=runs/flair

Add --config.data.label_column=fine_grained_labels for the 1,628 fine labels. These settings are
untuned: they have not been run on the real data.
"""

from ml_collections import ConfigDict

import fedjax_dp


def get_config() -> ConfigDict:
    config = fedjax_dp.load_config()
    config.rounds = 5000
    config.cohort_size = 5000
    config.eval_every = 100
    config.data.name = "flair"

    config.client.epochs = 2
    config.server.schedule = "linear"
    config.privacy.epsilon = 2.0
    return config
