"""A whitened head on DINOv2 features of FLAIR: 41,131 users, 17 labels, a formal epsilon of 2.

    fedjax-dp train --config=flair --workdir=runs/flair

Add --config.data.label_column=fine_grained_labels for the 1,628 fine labels. These settings are
untuned: they have not been run on the real data.
"""

from ml_collections import ConfigDict

import fedjax_dp


def get_config() -> ConfigDict:
    config = fedjax_dp.load_config()
    config.algorithm = "whitened"
    config.data.name = "flair"
    config.model.backbone = "dinov2_s"
    config.privacy.epsilon = 2.0
    config.privacy.paper_delta = True
    return config
