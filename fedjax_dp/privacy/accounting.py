"""Epsilon for a sequence of noisy sums, and the noise that meets a target.

Every figure is an upper bound, except an audit's `epsilon_lower_bound`. All of them but the Skellam
mechanism's Renyi curve come from dp-accounting.
"""

import dataclasses
import decimal
import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import dp_accounting
import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, special

from fedjax_dp.aliases import Json

ADD_OR_REMOVE = "add_or_remove"
REPLACE = "replace"
ZERO_OUT = "zero_out"  # Only ever with everyone in the release, where it equals add-or-remove.
SENSITIVITY = {ADD_OR_REMOVE: 1, REPLACE: 2, ZERO_OUT: 1}  # How far a user moves a sum, in bounds.

MIN_NOISE, MAX_NOISE = 0.05, 1e9  # The range in which a noise multiplier is looked for.
LEAST_SKELLAM_BOUND = 16.0
_RDP_ORDERS = (*range(2, 17), 20, 24, 32, 48, 64, 96, 128, 512, 2048)
# Composing by FFT leaves an error in delta of either sign, measured at about 1e-17 per round.
_ROUNDING_PER_ROUND = 1e-15
_MAX_GRID = 20_000  # Points across a privacy loss distribution; bounds time and memory.
_LARGEST_USEFUL_EPSILON = 20  # A larger one says nothing of error rates above e^-20.

# dp-accounting warns of each RDP order that it leaves out, which can only loosen its bound.
logging.getLogger("absl").addFilter(lambda record: "_compute_log_a_frac" not in str(record.msg))


class Release(NamedTuple):
    """Describes `rounds` sums, each with noise of `noise_multiplier` times its sensitivity.

    `event` is one of them, with the sampling that takes a share `rate` of the users into it.
    """

    event: dp_accounting.DpEvent
    rounds: int
    noise_multiplier: float
    rate: float

    def to_json(self) -> Json:
        """Describes it so that another accountant can rebuild the event."""
        sampling: Json = {"sampling": "none" if self.rate == 1 else "poisson"}
        if isinstance(event := self.event, dp_accounting.SampledWithoutReplacementDpEvent):
            sizes = {"population": event.source_dataset_size, "cohort_size": event.sample_size}
            sampling = {"sampling": "fixed"} | sizes
        noise = type(getattr(event, "event", event)).__name__.removesuffix("Event")
        return sampling | {
            "sampling_rate": self.rate,
            "rounds": self.rounds,
            "noise": noise.removesuffix("Dp").lower(),
            "noise_multiplier": self.noise_multiplier,
        }


@dataclasses.dataclass(frozen=True)
class SkellamEvent(dp_accounting.DpEvent):
    """Describes a sum of integer vectors of norm at most D, with Skellam variance (z D)^2.

    D must be at least `LEAST_SKELLAM_BOUND`.
    """

    noise_multiplier: float


def gaussian(noise_multiplier: float, rounds: int = 1) -> Release:
    """Returns the release of `rounds` Gaussian sums over all users, without sampling."""
    return Release(dp_accounting.GaussianDpEvent(noise_multiplier), rounds, noise_multiplier, 1.0)


@functools.lru_cache(maxsize=4096)
@np.errstate(divide="ignore")  # For enormous noise, dp-accounting rightly takes the log of 0.
def epsilon(
    releases: tuple[Release, ...], delta: float, adjacency: str, rough: bool = False
) -> float:
    """Computes the epsilon of all `releases` together. `rough` is quicker and a little higher."""
    if min(r.noise_multiplier for r in releases) < 1e-6:
        return math.inf
    if not all(_is_gaussian(r.event) for r in releases):  # What follows is for that noise alone.
        return _rdp(releases, delta)
    bound = float(dp_accounting.get_epsilon_gaussian(_as_one_gaussian(releases), delta))
    if bound == 0 or not _gains_from_sampling(releases):
        return bound
    rounding = _ROUNDING_PER_ROUND * sum(r.rounds for r in releases)
    if not _has_pld(releases, adjacency) or rounding > delta / 2:
        return min(bound, _rdp(releases, delta))
    return _pld(releases, delta - rounding, bound, 25 if rough else 200)


@functools.lru_cache(maxsize=256)
@np.errstate(divide="ignore")
def total_variation(releases: tuple[Release, ...], adjacency: str, spent: float) -> float:
    """Bounds delta at epsilon 0, or returns 1 for noise that is not Gaussian.

    `spent` is the releases' epsilon, which only sets how fine the computation is.
    """
    if not all(_is_gaussian(r.event) for r in releases):
        return 1.0
    bound = math.erf(1 / (_as_one_gaussian(releases) * math.sqrt(8)))
    return min(bound, float(_sampled_deltas(releases, adjacency, spent, np.zeros(1))[0]))


@np.errstate(divide="ignore")
def trade_off(
    releases: tuple[Release, ...], adjacency: str, spent: float, false_positives: np.ndarray
) -> np.ndarray:
    """Bounds from below any test's false negative rate, at each of these false positive rates.

    The bound is exact for Gaussian sums over everyone (Dong, Roth and Su, arXiv 1905.02383), and 0
    for noise that is not Gaussian. `spent` is as for `total_variation`.
    """
    if not all(_is_gaussian(r.event) for r in releases):
        return np.zeros_like(false_positives)
    bound = special.ndtr(-special.ndtri(false_positives) - 1 / _as_one_gaussian(releases))
    epsilons = np.linspace(0, min(3 * spent, _LARGEST_USEFUL_EPSILON), 400)
    deltas = _sampled_deltas(releases, adjacency, spent, epsilons)
    return np.maximum(bound, trade_off_of_pairs(epsilons, deltas, false_positives))


def trade_off_of_pairs(
    epsilons: ArrayLike, deltas: ArrayLike, false_positives: np.ndarray
) -> np.ndarray:
    """Gives the `trade_off` [rates] that follows from some pairs of epsilon and delta alone."""
    factors = np.exp(np.minimum(epsilons, 700))[:, None]  # A larger one would overflow.
    rest = 1 - np.asarray(deltas)[:, None]
    lines = np.maximum(rest - factors * false_positives, (rest - false_positives) / factors)
    return lines.max(axis=0, initial=0)


def _sampled_deltas(
    releases: tuple[Release, ...], adjacency: str, spent: float, epsilons: np.ndarray
) -> np.ndarray:
    """Bounds delta at ascending `epsilons` by the privacy loss distribution, or else by 1."""
    if spent == 0 or not _gains_from_sampling(releases) or not _has_pld(releases, adjacency):
        return np.ones_like(epsilons)
    accountant = _pld_accountant(releases, _interval(releases, spent, 100))
    return accountant.get_delta(epsilons) + _ROUNDING_PER_ROUND * sum(r.rounds for r in releases)


def calibrate(epsilon_of: Callable[[float], float], target: float) -> float:
    """Finds the least noise multiplier, to 0.1%, whose epsilon is within `target`.

    Returns infinity if none up to MAX_NOISE does.
    """

    def excess(log_factor: float) -> float:
        spent = epsilon_of(math.exp(log_factor))
        return math.log(max(spent, 1e-3 * target) / target)

    low = high = 0.0
    while excess(high) > 0:
        low, high = high, high + 1
        if high > math.log(MAX_NOISE):
            return math.inf
    while excess(low) <= 0:
        if low <= math.log(MIN_NOISE):
            return math.exp(low)
        low, high = max(low - 0.5, math.log(MIN_NOISE)), low
    # Five digits, rounded up: another machine's last bits then give the same noise.
    digits = decimal.Context(5, decimal.ROUND_CEILING)
    factor = digits.create_decimal(math.exp(optimize.brentq(excess, low, high, xtol=1e-5)))
    while epsilon_of(float(factor)) > target:
        factor = digits.multiply(factor, decimal.Decimal("1.0001"))
    return float(factor)


@functools.cache
def calibrate_as_published(
    population: int, cohort_size: int, rounds: int, target: float, delta: float
) -> float:
    """Finds the noise multiplier that the paper's released code would use.

    That passes its rounds to TensorFlow Privacy's `compute_noise` as epochs, which charges
    population / cohort steps for each, by RDP at these orders.
    """
    orders = [*(n / 4 for n in range(5, 11)), 3, 3.5, 4, 4.5, *range(5, 64), 128, 256, 512]
    steps, rate = -(-rounds * population // cohort_size), cohort_size / population

    def excess(z: float) -> float:
        event = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(z))
        return _rdp((Release(event, steps, z, rate),), delta, orders) - target

    low, high = 0.3, 1e6
    if excess(high) > 0:
        return math.inf
    z = low if excess(low) <= 0 else optimize.brentq(excess, low, high, rtol=1e-7)
    return float(decimal.Context(5, decimal.ROUND_CEILING).create_decimal(z))


@np.errstate(divide="ignore")
def equivalent_noise(release: Release, delta: float, adjacency: str) -> float:
    """Finds the noise, in clip bounds, with which one sum over everyone has the same epsilon."""
    spent = epsilon((release,), delta, adjacency)
    if release.rate == 1 or not 0 < spent < 1e3:
        return SENSITIVITY[adjacency] * release.noise_multiplier / math.sqrt(release.rounds)
    return SENSITIVITY[adjacency] * float(dp_accounting.get_sigma_gaussian(spent, delta))


def epsilon_lower_bound(
    canaries: np.ndarray, controls: np.ndarray, delta: float, confidence: float
) -> float:
    """Bounds epsilon from below, given independent scores of users present and users absent.

    Under (epsilon, delta), every test has TPR <= e^epsilon FPR + delta. The tests here put their
    threshold at the 1st, 2nd, 4th, ... highest control. The FPR at the k-th highest of n follows
    Beta(k, n - k + 1), the TPR gets a Clopper-Pearson bound, and all share the chance of error.
    """
    ranks = 2 ** np.arange(len(controls).bit_length())
    error = (1 - confidence) / (2 * len(ranks))
    false_rates = special.betaincinv(ranks, len(controls) - ranks + 1, 1 - error)
    hits = (canaries[:, None] > np.sort(controls)[-ranks]).sum(axis=0)
    true_rates = special.betaincinv(np.maximum(hits, 1), len(canaries) - hits + 1, error)
    ratios = (np.where(hits > 0, true_rates, 0) - delta) / false_rates
    return float(np.log(max(1, ratios.max())))


def _is_gaussian(event: dp_accounting.DpEvent) -> bool:
    return isinstance(getattr(event, "event", event), dp_accounting.GaussianDpEvent)


def _as_one_gaussian(releases: tuple[Release, ...]) -> float:
    """Composes Gaussians into one multiplier: exactly, or as a bound if any is sampled."""
    return sum(r.rounds / r.noise_multiplier**2 for r in releases) ** -0.5


def _gains_from_sampling(releases: tuple[Release, ...]) -> bool:
    computable = all(MIN_NOISE / 2 <= r.noise_multiplier <= 1e6 for r in releases)
    return computable and any(r.rate != 1 for r in releases)


def _has_pld(releases: tuple[Release, ...], adjacency: str) -> bool:
    return adjacency != REPLACE and dp_accounting.pld.PLDAccountant().supports(_composed(releases))


def _composed(releases: tuple[Release, ...]) -> dp_accounting.DpEvent:
    stages = [dp_accounting.SelfComposedDpEvent(r.event, r.rounds) for r in releases]
    return dp_accounting.ComposedDpEvent(stages)


def renyi(release: Release, orders: Sequence[float] = _RDP_ORDERS) -> np.ndarray:
    """Computes the Renyi divergence at each order, under the adjacency that the sampler needs."""
    if isinstance(release.event, SkellamEvent):
        return release.rounds * _skellam_renyi(release.event.noise_multiplier, np.array(orders))
    relations = dp_accounting.NeighboringRelation
    fixed_size = isinstance(release.event, dp_accounting.SampledWithoutReplacementDpEvent)
    relation = relations.REPLACE_ONE if fixed_size else relations.ADD_OR_REMOVE_ONE
    accountant = dp_accounting.rdp.RdpAccountant(orders, relation)
    return accountant.compose(release.event, release.rounds).rdp


def _skellam_renyi(z: float, orders: np.ndarray) -> np.ndarray:
    """Applies Corollary 3.6 of Agarwal, Kairouz and Liu (2021), which is for integer orders.

    The 1-norm of an integer vector is at most D^2, and the bound falls with D. So this holds for
    every D that the event allows, and the noise can be calibrated before the model is known.
    """
    excess = np.minimum((2 * orders + 5) / (4 * z**4 * LEAST_SKELLAM_BOUND**2), 3 / (2 * z**2))
    return np.where(orders % 1 == 0, orders / (2 * z**2) + excess, np.inf)


def _rdp(
    releases: tuple[Release, ...], delta: float, orders: Sequence[float] = _RDP_ORDERS
) -> float:
    curve = np.sum([renyi(release, orders) for release in releases], axis=0)
    return float(dp_accounting.rdp.compute_epsilon(orders, curve, delta)[0])


def _pld(releases: tuple[Release, ...], delta: float, bound: float, fineness: int) -> float:
    """Tightens `bound` with privacy loss distributions on finer and finer grids.

    Every grid rounds pessimistically, so each result is valid. No fixed grid suits all budgets:
    dp-accounting's default is too coarse for an epsilon of 0.01 and needlessly slow for 100.
    """
    previous = math.inf
    while bound and (interval := _interval(releases, bound, fineness)) <= previous / 2:
        tighter = float(_pld_accountant(releases, interval).get_epsilon(delta))
        bound, previous = min(bound, tighter), interval
    return bound


def _interval(releases: tuple[Release, ...], bound: float, fineness: int) -> float:
    """Chooses the spacing of a grid of privacy losses, for an epsilon of about `bound`."""
    points = min(fineness * math.sqrt(sum(r.rounds for r in releases)), _MAX_GRID)
    return min(10.0, max(max(map(_loss_range, releases)) / _MAX_GRID, bound / points))


def _pld_accountant(
    releases: tuple[Release, ...], interval: float
) -> dp_accounting.pld.PLDAccountant:
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=interval)
    return accountant.compose(_composed(releases))


def _loss_range(release: Release) -> float:
    """Estimates how far one round's privacy loss reaches, at ten standard deviations."""
    rate, z = release.rate, release.noise_multiplier
    reach = 0.5 / z**2 + 10 / z
    return reach + math.log(rate + (1 - rate) * math.exp(-reach))
