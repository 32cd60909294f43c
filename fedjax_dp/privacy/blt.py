"""Buffered linear Toeplitz (BLT) noise for DP-FTRL (McMahan, Xu and Zhang 2024).

The rounds' noise is C^-1 Z for independent Gaussian Z, so that later rounds cancel much of what
earlier ones added. C is lower-triangular Toeplitz with the first column

    1, sum(scale), sum(scale x decay), sum(scale x decay^2), ...

The run is then one Gaussian release of C X + Z, where X has a round's sum in each row.
"""

import contextlib
import dataclasses
import functools
import math
from types import ModuleType
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_dp import files
from fedjax_dp.aliases import Json
from fedjax_dp.errors import InputError, log
from fedjax_dp.privacy import accounting
from fedjax_dp.privacy.aggregators import Buffers, Correlation, Gaussian, float64_arithmetic
from fedjax_dp.privacy.samplers import InTurns, Sampler
from fedjax_dp.progress import progress_bar

FORMAT_VERSION = 1  # The format of the cached correlations.
_MOST_BUFFERS = 3  # Each is as large as a user's vector.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BufferedToeplitz(Gaussian):
    """Correlates the noise through buffers, each with a decay and a scale. It may have none."""

    decay: tuple[float, ...] = ()
    scale: tuple[float, ...] = ()

    def for_stage(self, sampler: Sampler, rounds: int, saved: Correlation | None) -> Self:
        if not isinstance(sampler, InTurns) or self.quantile:
            raise InputError(
                "privacy.noise=blt has a guarantee only if users take turns and the bound is fixed."
                " Set privacy.sampling=min_separation and privacy.clip_quantile=0."
            )
        if saved is None:
            saved = optimised(rounds, sampler.separation, sampler.most_turns(rounds))
        decay, scale = saved or ((), ())
        return dataclasses.replace(self, decay=decay, scale=scale)

    @property
    def correlation(self) -> Correlation:
        return (self.decay, self.scale) if self.decay else ()

    def first_buffers(self, length: int) -> Buffers:
        return tuple(np.zeros(length, np.float32) for _ in self.decay)

    def correlate(self, buffers: Buffers, fresh: jax.Array) -> tuple[jax.Array, Buffers]:
        """Computes the next row of C^-1 Z from that of Z."""
        noise = fresh - sum(scale * kept for scale, kept in zip(self.scale, buffers, strict=True))
        return noise, tuple(d * kept + noise for d, kept in zip(self.decay, buffers, strict=True))

    def release(self, sampler: Sampler, rounds: int, z: float) -> accounting.Release:
        assert isinstance(sampler, InTurns)
        if not self.decay:
            return sampler.release(rounds, z)
        turns = sampler.separation, sampler.most_turns(rounds)
        return accounting.gaussian(z / _sensitivity(self.correlation, rounds, *turns))

    def describe(self) -> Json:
        return {"blt": {"decay": list(self.decay), "scale": list(self.scale)}}


@functools.cache
def optimised(rounds: int, separation: int, turns: int) -> Correlation:
    """Finds the float32 correlation that gives the running sums the least mean squared error."""
    if rounds == 1:
        return ()
    path = files.cache_dir("blt") / f"{rounds}_{separation}_{turns}.json"
    with files.locked(path):
        # Any correlation is safe to use, since its sensitivity is computed afresh.
        with contextlib.suppress(InputError, LookupError, TypeError, ValueError):
            if (kept := files.read_json(path))["format_version"] == FORMAT_VERSION:
                return tuple(tuple(map(float, kept[part])) for part in ("decay", "scale"))
        decay, scale = _search(rounds, separation, turns)
        files.write_json(path, {"format_version": FORMAT_VERSION, "decay": decay, "scale": scale})
    return decay, scale


def _search(rounds: int, separation: int, turns: int) -> Correlation:
    log.info("Optimising the noise's correlation. The result is kept in the cache.")
    with jax.enable_x64(), progress_bar("Optimising", None, "step") as bar:

        def count(_: object) -> None:
            bar.update()

        best = _library().buffered_toeplitz.optimize(
            n=rounds,
            min_sep=separation,
            max_participations=turns,
            error="mean",
            min_buffers=0,
            max_buffers=_MOST_BUFFERS,
            callback=count,
        )
    parts = best.buf_decay, best.output_scale
    return tuple(tuple(np.asarray(part, np.float32).tolist()) for part in parts)


@functools.cache
def _sensitivity(correlation: Correlation, rounds: int, separation: int, turns: int) -> float:
    """Computes the most that one user adds to the norm of C X, in clip bounds."""
    decay, scale = correlation
    column = np.append(1, np.power.outer(decay, np.arange(rounds - 1)).T @ scale)
    if not ((column >= 0).all() and (np.diff(column) <= 0).all()):  # The formula needs both.
        raise InputError(f"{correlation} has no known sensitivity. Set privacy.noise=independent.")
    squared = functools.partial(
        _library().toeplitz.minsep_sensitivity_squared,
        min_sep=separation,
        max_participations=turns,
        skip_checks=True,
    )
    with float64_arithmetic():
        return math.sqrt(jax.jit(squared)(jnp.asarray(column)))


def _library() -> ModuleType:
    try:
        import jax_privacy.matrix_factorization.buffered_toeplitz
        import jax_privacy.matrix_factorization.toeplitz
    except ImportError as error:
        raise InputError("privacy.noise=blt needs an extra: pip install jax-privacy.") from error
    return jax_privacy.matrix_factorization
