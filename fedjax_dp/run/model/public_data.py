"""`head.public_data`: unlabelled images or features, which no guarantee protects."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import spatial

from fedjax_dp import files
from fedjax_dp.config.schema import DataConfig
from fedjax_dp.data import images
from fedjax_dp.data.loose_images import ImageFiles
from fedjax_dp.data.rgb import Window
from fedjax_dp.data.store import ClientData
from fedjax_dp.engine.hardware import Hardware
from fedjax_dp.errors import InputError, explained, log
from fedjax_dp.ingest.unlabelled import read_inputs
from fedjax_dp.run.model import workloads
from fedjax_dp.run.model.network import Network

MOST_INPUTS = 50_000
_CHECKED = 20  # The images whose contrast is looked at, since cached features need no others.
_SAME = 0.02  # Features this close, over the public ones' spread, are taken for one image.
_SEARCH_WIDTH, _SEARCH_ROWS = 12, 8192


class PublicInputs(NamedTuple):
    """Image files, or an array of images or features. `digest` is of their content alone."""

    x: list[Path] | np.ndarray
    digest: str
    window: Window | None  # The training data's.


def read(path: str, how: DataConfig) -> PublicInputs:
    """Lists the public inputs, whose images are read as `how` says of the training data's."""
    window = images.window_of(how.window, how.bit_depth)
    with explained(f"head.public_data={path}", InputError):
        _, x = read_inputs(path, window)
        if not 2 <= len(x) <= MOST_INPUTS:
            raise InputError(
                f"It must hold from 2 to {MOST_INPUTS:,} inputs, not {len(x):,}. Give a folder of "
                "images or an .npy file. A few thousand are enough."
            )
        if isinstance(x, np.ndarray):
            content = hashlib.sha256(np.ascontiguousarray(x).data).hexdigest()
            return PublicInputs(x, files.digest([x.shape, content]), None)
        named = sorted((hashlib.sha256(images.read_file(file)).hexdigest(), file) for file in x)
        x = [file for _, file in named]
        sample = ImageFiles(x[:_CHECKED], images.Fit(8), window)
        sample[np.arange(sample.shape[0])]
        sample.check_losses()
    return PublicInputs(x, files.digest([name for name, _ in named]), window)


def features_of(
    public: PublicInputs, network: Network | None, hardware: Hardware, width: int
) -> np.ndarray:
    """Returns the public inputs' features [N, width], which are extracted if they are images."""
    x = public.x
    if isinstance(x, list) or x.ndim != 2:
        if network is None:
            raise InputError(
                "head.public_data holds images, and the training data features. Give an .npy file "
                "of features [N, D] from the same backbone."
            )
        digest = files.digest([public.digest, public.window]) if public.window else public.digest
        fit = network.preprocessing.fit()
        column = ImageFiles(x, fit, public.window) if isinstance(x, list) else x
        x = np.asarray(workloads.FeatureCache(network, hardware).of_images(column, digest))
    if x.shape[1] != width:
        raise InputError(
            f"head.public_data has {x.shape[1]} features, and the training data {width}. Extract "
            "both with the same backbone."
        )
    if len(x) < width:
        log.warning(
            "head.public_data has %d inputs, too few to whiten %d features well.", len(x), width
        )
    return x


def overlaps(public: np.ndarray, train: ClientData) -> bool:
    """Says whether any public row lies next to a training row, and logs how many do.

    Features also find re-encoded copies. Neighbours are looked for in a projection, which widens no
    gap, and then checked in full.
    """
    radius = _SAME * np.linalg.norm(public.std(axis=0, dtype=float)) + 1e-30
    distinct, counts = np.unique(public, axis=0, return_counts=True)
    basis, _ = np.linalg.qr(np.random.default_rng(0).normal(size=(public.shape[1], _SEARCH_WIDTH)))
    tree, is_shared = spatial.KDTree(distinct @ basis), np.zeros(len(distinct), bool)
    for start in range(0, len(train.rows), _SEARCH_ROWS):
        x = np.asarray(train.x[train.rows[start : start + _SEARCH_ROWS]], float)
        gaps, nearest = tree.query(x @ basis, distance_upper_bound=radius)
        x, nearest = x[np.isfinite(gaps)], nearest[np.isfinite(gaps)]
        is_shared[nearest[np.linalg.norm(x - distinct[nearest], axis=1) <= radius]] = True
    if shared := int(counts[is_shared].sum()):
        log.warning(
            "%d of the %d inputs in head.public_data are also in the training data, or nearly so. "
            "They reach the model without noise, so it will not be fit for release.",
            *(shared, len(public)),
        )
    return shared > 0
