"""What should I train? Each method, with Head and FiLM, at epsilon 8 and without privacy.

    fedjax-dp sweep --config=compare --config.data.path=my_data.npz --workdir=runs/compare

The data may be images or features: the members that do not suit it are skipped. FiLM takes nearly
all of the time, and --config.model.tune=head leaves it out.
"""

from ml_collections import ConfigDict

import fedjax_dp


def get_config() -> ConfigDict:
    config = fedjax_dp.load_config()
    config.data.val_clients = 20
    config.sweep.own_val = True  # Those users are held out only if there is no validation split.

    # Everyone in each round, as for the whitened heads, so that any population will do.
    config.privacy.sampling = "full"
    config.rounds = 30
    config.server.schedule = "linear"

    config.sweep.grid = (
        "model.backbone=resnet18,none model.tune=head,film algorithm=fedopt,whitened "
        "privacy.epsilon=8,inf server.learning_rate=0.003,0.03"
    )
    return config
