"""Training without federation and without privacy: plain SGD on all of the data, as one user.

    fedjax-dp train --config=central --config.data.path=my_data.npz --workdir=runs/central

A round is an epoch, or a random 2,048 examples of larger data. With one user there is nobody to
hold out, so the scores come from the data's own validation and test splits.
"""

from ml_collections import ConfigDict

import fedjax_dp


def get_config() -> ConfigDict:
    config = fedjax_dp.load_config()
    config.data.partition = "iid"
    config.data.num_clients = 1
    config.privacy.sampling = "full"
    config.privacy.epsilon = float("inf")

    config.client.learning_rate = 0.03
    config.client.batch_size = 32
    config.client.max_examples = 2048

    # The server takes the user's step as it is at first, and less of it as the run goes on.
    config.server.optimizer = "sgd"
    config.server.learning_rate = 1.0
    config.server.schedule = "linear"
    return config
