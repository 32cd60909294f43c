"""The paper's protocol on CIFAR-100: 500 Pachinko users, epsilon 8 for a simulated cohort of 100.

    fedjax-dp sweep --config=paper_cifar100 --workdir=runs/paper_cifar100

That is the whole study, which needs an accelerator. docs/paper.md has results for a part, and
what differs from the paper's released code. `train` runs one untuned member.
"""

from ml_collections import ConfigDict

import fedjax_dp


def get_config() -> ConfigDict:
    config = fedjax_dp.load_config()
    config.rounds = 500
    config.cohort_size = 20
    config.eval_every = 50

    config.data.name = "cifar100"
    config.data.partition = "pachinko"
    config.data.num_clients = 500
    config.data.val_clients = 50

    config.augment.crop = True
    config.augment.flip = "both"
    config.model.backbone = "resnet18_tv"
    config.model.pre_logits = True

    config.client.epochs = 5
    config.client.batch_size = 100
    config.client.clip_norm = 10.0

    config.server.learning_rate = 0.05
    config.server.eps = 0.01
    config.server.eps_placement = "uncorrected"

    config.privacy.sampling = "fixed_as_poisson"
    config.privacy.noise_cohort_size = 100
    config.privacy.calibration = "published"
    config.privacy.paper_delta = True

    config.sweep.grid = (
        "model.backbone=resnet18_tv,bit_r50,vit_b16 model.tune=head,film,all "
        "privacy.epsilon=inf,8 privacy.calibration=published,correct "
        "privacy.clip_quantile=0.1,0.5,0.8 "
        "client.learning_rate=0.01,0.05,0.1 server.learning_rate=0.05,0.1,0.5 seed=0,1,2"
    )
    config.sweep.private_rates = "0.5,0.1,0.02,0.01"
    config.sweep.refit = True
    return config
