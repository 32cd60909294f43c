"""Your own data: its own users, none held out, constant learning rates and a formal epsilon of 8.

    fedjax-dp train --config=custom --config.data.path=my_data.npz --workdir=runs/mine

These are the defaults of every setting: a head on ResNet-18 features at 224 px.
"""

from ml_collections import ConfigDict

import fedjax_dp


def get_config() -> ConfigDict:
    return fedjax_dp.load_config()
