"""The paper's protocol on FLAIR: 41,131 users, epsilon 2 for a simulated cohort of 5,000.

    fedjax-dp sweep --config=paper_flair --workdir=runs/paper_flair

It needs an accelerator, and has not been run on the real data. See docs/paper.md.
"""

from ml_collections import ConfigDict

import fedjax_dp


def get_config() -> ConfigDict:
    config = fedjax_dp.load_config("paper_cifar100")
    config.rounds = 5000
    config.cohort_size = 200
    config.eval_every = 500

    config.data.name = "flair"
    config.data.partition = "natural"
    config.data.num_clients = 0
    config.data.val_clients = 0  # FLAIR has validation users of its own.

    config.client.epochs = 2
    config.client.batch_size = 16

    config.privacy.epsilon = 2.0
    config.privacy.noise_cohort_size = 5000

    config.sweep.grid = (
        "model.backbone=resnet18_tv,bit_r50,vit_b16 model.tune=head,film,all "
        "privacy.epsilon=inf,2 privacy.calibration=published,correct "
        "client.learning_rate=0.01,0.05,0.1 server.learning_rate=0.01,0.05,0.1"
    )
    config.sweep.refit = False
    return config
