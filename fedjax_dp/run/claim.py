"""A run's guarantee: its plan's epsilon, with the facts of its settings, data and start."""

import dataclasses

import numpy as np

from fedjax_dp import files
from fedjax_dp.config.schema import Config
from fedjax_dp.data.dataset import Dataset, require_releasable
from fedjax_dp.errors import InputError
from fedjax_dp.guarantee import Guarantee
from fedjax_dp.privacy.composition import composed
from fedjax_dp.privacy.plan import Plan
from fedjax_dp.run import evaluation, personalization
from fedjax_dp.run.build import Data, has_public_population, used_count
from fedjax_dp.run.model.start import Start

_FIND_USERS = ("client_column", "layout")
_FORM_USERS = ("num_clients", "alpha", "beta", "classes_per_client", "size_skew", "partition_seed")


def guarantee_of(config: Config, plan: Plan, data: Data, seed: int | None = None) -> Guarantee:
    """Returns what the run claims in its summary and its model file."""
    partition = config.data.partition
    claim, count = plan.claim(), used_count(config, data)
    claim = dataclasses.replace(
        claim,
        public_population=claim.public_population or has_public_population(config, data),
        screened=config.for_release,
        partition=partition,
        declared_population=config.privacy.declared_population > 0,
        declared_classes=data.dataset.classes_declared,
        secret_seed=config.secret,
        secret_id=files.digest([seed, "id"])[:32] if config.secret and seed is not None else "",
        count_id=count.id if count else "",
    )
    if claim.private:
        keys = _FIND_USERS if partition == "natural" else _FORM_USERS
        how = [getattr(config.data, key) for key in keys]
        if config.data.user_ids == "merged":
            how.append("merged")
        claim = dataclasses.replace(
            claim,
            partition_id=files.digest(how)[:16] if any(how) else "",
            watched_validation=config.watches_validation,
            anonymous_validation=config.watches_validation and validates_anonymously(data.dataset),
            public_data=data.public is not None,
        )
    if config.model.start and data.start:
        claim = _with_start(claim, data.start)
    return claim


def _with_start(claim: Guarantee, start: Start) -> Guarantee:
    """`model.start` gives each run cohorts of its own, so the runs compose as independent ones."""
    claim = dataclasses.replace(claim, earlier=start.earlier, public_start=not start.earlier)
    if not start.earlier or not claim.private:
        return claim
    last = start.earlier[-1]
    regrouped = (last.partition, last.partition_id) != (claim.partition, claim.partition_id)
    # Simulated users follow the order of the rows, so only the very same data gives the same ones.
    regrouped |= claim.partition != "natural" and not start.same_data
    chain = [*start.earlier, dataclasses.replace(claim, regrouped=regrouped)]
    return dataclasses.replace(chain[-1], composed=composed(chain, [None] * len(chain)))


def validates_anonymously(dataset: Dataset) -> bool:
    """Whether there is validation data without user ids, which may be the training users' own."""
    return "val" in dataset.splits and not dataset.splits["val"].num_clients


def check(config: Config, data: Data, resumes: bool = False) -> None:
    """Refuses a run that cannot have its guarantee. One that `resumes` was screened as it began."""
    evaluation.check_score(config.score, data.dataset)
    if config.watches_validation and "val" not in data.dataset.splits:
        raise InputError("keep=best and patience need validation data. Set data.val_clients.")
    if config.watches_validation and config.privacy.enabled:
        require_separate_validation(data, "keep=best" if config.keep == "best" else "patience")
    if config.personalize.epochs:
        personalization.splits_for(data.dataset, config.client.max_examples)
    if not resumes:
        _check_safe(config, data)


def _check_safe(config: Config, data: Data) -> None:
    """Refuses a run for release whose model file would hold a fact about single users."""
    privacy, silos = config.privacy, len(data.dataset.silos)
    if privacy.trust == "silo" and 0 < privacy.declared_silos < silos:
        raise InputError(
            f"privacy.declared_silos is {privacy.declared_silos:,}, and the data has {silos:,} "
            "silos. Declare every silo that could take part."
        )
    if not config.for_release:
        return
    require_releasable(data.dataset, config.data)
    if privacy.trust == "silo" and not privacy.declared_silos:
        raise InputError(
            "The model file states the number of silos, which could give away a silo's only user. "
            "Declare how many could take part, whether or not they have data: "
            "--config.privacy.declared_silos=N. An experiment with a seed need not."
        )


def require_separate_validation(data: Data, chooser: str) -> None:
    """Refuses training users who also validate, since the setting `chooser` adds no noise."""
    shared = np.isin(data.dataset.splits["val"].ids, data.dataset.splits["train"].ids).sum()
    if shared:
        raise InputError(
            f"{shared:,} of the training users also have examples in the validation split. Under "
            f"{chooser} those choose the model without noise, so no epsilon would hold for them. "
            "Set data.val_clients to hold out whole users instead. If the two splits only number "
            "different people alike, give them different ids."
        )
