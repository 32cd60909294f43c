"""What a run guarantees, as one record. Its caveats and its words derive from the record's facts.

An epsilon is rounded up. A page or a command states the terms of one guarantee, and every other
epsilon in it is marked with the terms in which it differs.
"""

import collections
import dataclasses
import decimal
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fedjax_dp.aliases import Json

TERMS = ("epsilon", "delta", "guarantee", "adjacency", "trust")  # As the keys of JSON and CSV.
STAGE_KEYS = (
    *("name", "share", "sampling", "sampling_rate", "rounds", "noise_multiplier", "cohort_size"),
    *("applied_noise_multiplier", "aggregator"),
)
# What reading a guarantee raises, if it was edited or damaged.
DAMAGE = (AttributeError, LookupError, TypeError, ValueError, ArithmeticError, StopIteration)

_LABELS = {
    "formal": "The run that was executed has this guarantee.",
    "simulated": "A small cohort was trained with a larger cohort's noise level. This epsilon "
    "belongs to the larger run, and the model that was trained does not have it.",
    "approximate": "Fixed-size cohorts were accounted as if they were Poisson samples, so this "
    "epsilon is not a proven bound.",
    "none": "This run gives no privacy guarantee.",
}
_NEIGHBOURS = {
    "add_or_remove": "Adding or removing one user with all of their examples",
    "replace": "Replacing one user's examples with any others",
    "zero_out": "Having one user send nothing in all of their turns",
}
_TRUSTS = {  # Whom an epsilon protects against, briefly and in full.
    "central": (
        "all but the server",
        "It protects against anyone but the server, which is trusted with each user's vector.",
    ),
    "silo": (
        "all but the user's own silo",
        "It protects against the server and the other silos. A user trusts its own silo alone.",
    ),
    "distributed": (
        "the server too, given secure aggregation",
        "It protects against the server too, if that learns only each round's sum and the other "
        "users keep their shares of the noise secret. Secure aggregation was only simulated.",
    ),
    "local": (
        "everyone",
        "It protects against everyone, even one who reads all that a user sends.",
    ),
}
_LARGE_EPSILON, _LARGE_DELTA = 10, 0.01


def rounded_up(epsilon: float, digits: int = 4) -> float:
    """Rounds up to so many significant digits, so that no epsilon is understated."""
    return float(decimal.Context(digits, decimal.ROUND_CEILING).create_decimal(repr(epsilon)))


class Search(NamedTuple):
    """Describes the random search that a model is from. A losing run has only the defaults."""

    trials: int = 0
    settings: Json | None = None
    best_run: "Guarantee | None" = None

    def to_json(self) -> Json:
        return self._asdict() | {"best_run": self.best_run.to_json()} if self.best_run else {}


@dataclasses.dataclass(frozen=True)
class Guarantee:
    """Holds an epsilon with its terms, and the run's public facts that qualify it.

    Attributes:
        label: formal, simulated, approximate or none. JSON has it as "guarantee".
        noise_on_mean: the last stage's noise on a round's mean, over the clip bound.
        stages: what an accountant needs of each: the `STAGE_KEYS`, and any details of its sampler
            and its aggregator.
        executed: under the label `simulated`, that of the run as it was trained.
        declared_population: whether `population` is a declared figure, and not the true count.
        public_population: whether the true count is a setting, or the adjacency holds it fixed.
        count_epsilon: if `population` is a noisy count, its part of `epsilon`. The rest is that of
            the `stages`.
        declared_classes: whether the user or the data's format declared the class names.
        screened: whether the data passed the checks that keep single users out of the model file.
        secret_seed: None for a plan, which has no seed yet.
        secret_id, count_id: name the secret and the noisy count, which runs of a sweep share. They
            give nothing of either away.
        partition_id: names the settings that formed the simulated users.
        watched_validation: whether validation scores chose the round that was kept.
        anonymous_validation: whether validation data without user ids chose the model.
        chosen: whether a sweep compared it with other runs, or took its settings from that.
        public_data, public_start: whether `head.public_data`, or a start that was declared public,
            reached the model without noise.
        public_overlap: whether some of the `public_data` is in the training data too.
        at_sites: whether nodes at real sites trained it, and not the simulator.
        earlier: those of the runs behind `model.start`, oldest first, each with its `model` digest.
        composed: that of this run and the `earlier` ones together.
        regrouped: whether its users may consist of other examples than its start's users.
        faults: why a run of an older format may not have its epsilon.
    """

    epsilon: float
    delta: float
    label: str
    adjacency: str
    trust: str
    population: int = 0
    noise_multiplier: float | None = None
    noise_on_mean: float | None = None
    stages: tuple[Json, ...] = ()
    executed: "Guarantee | None" = None
    declared_population: bool = False
    public_population: bool = False
    count_epsilon: float = 0.0
    declared_classes: bool = False
    screened: bool = False
    secret_seed: bool | None = None
    secret_id: str = ""
    count_id: str = ""
    partition: str | None = None
    partition_id: str = ""
    watched_validation: bool = False
    anonymous_validation: bool = False
    chosen: bool = False
    public_data: bool = False
    public_start: bool = False
    public_overlap: bool = False
    at_sites: bool = False
    earlier: tuple["Guarantee", ...] = ()
    model: str = ""
    composed: "Guarantee | None" = None
    regrouped: bool = False
    search: Search | None = None
    faults: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not (self.label in _LABELS and self.adjacency in _NEIGHBOURS and self.trust in _TRUSTS):
            raise ValueError(f"unknown terms: {self.label}, {self.adjacency}, {self.trust}")

    # To and from JSON.

    @classmethod
    def from_row(cls, row: Json, prefix: str = "") -> "Guarantee":
        """Reads the `TERMS` alone, as from a row of metrics or results."""
        epsilon, delta, *words = (row[prefix + term] for term in TERMS)
        return cls(float(epsilon), float(delta), *words)  # Epsilon may be "inf".

    @classmethod
    def from_json(cls, claim: Json) -> "Guarantee":
        """Reads what `to_json` wrote, as in the "privacy" part of a summary."""
        facts = {name: claim[name] for name in _FACTS if name in claim}
        facts |= {key: cls.from_json(facts[key]) for key in facts.keys() & {"executed", "composed"}}
        for key, read in (("stages", _checked_stage), ("earlier", cls.from_json), ("faults", str)):
            facts[key] = tuple(map(read, facts.get(key, ())))
        if (search := facts.get("search")) is not None:
            best_run = cls.from_json(search["best_run"]) if search else None
            facts["search"] = Search(**search | {"best_run": best_run})
        return dataclasses.replace(cls.from_row(claim), **facts)

    def to_row(self) -> Json:
        values = self.epsilon, self.delta, self.label, self.adjacency, self.trust
        return dict(zip(TERMS, values, strict=True))

    def to_json(self) -> Json:
        """Writes the facts that are not at their default, and a run's or search's statement."""

        def plain(value: object) -> object:
            if isinstance(value, Guarantee | Search):
                return value.to_json()
            return list(map(plain, value)) if isinstance(value, tuple) else value

        claim = self.to_row()
        if self.stages or self.search:
            claim |= {"statement": self.statement, "caveats": self.caveats}
            claim |= {"fit_for_release": self.fit_for_release, "unfit": self.unfit}
        if self.stages:
            claim["noise_on_mean"] = self.noise_on_mean
        given = [name for name, default in _FACTS.items() if getattr(self, name) != default]
        return claim | {name: plain(getattr(self, name)) for name in given}

    # What follows from the facts.

    @property
    def private(self) -> bool:
        return self.label != "none"

    @property
    def as_executed(self) -> "Guarantee":
        """Returns the guarantee of the run as it was trained, not of one that it simulates."""
        return self.executed or self

    @property
    def overall(self) -> "Guarantee":
        """Returns what to compare the run by: with its start, unless it simulates a larger run."""
        return self if self.executed else self.composed or self

    @property
    def states_the_count(self) -> bool:
        """Says whether the model file has a private number of users, its own or its start's."""
        return not all(
            run.declared_population or run.public_population or run.count_epsilon
            for run in (self, *self.earlier)
        )

    @property
    def fit_for_release(self) -> bool:
        return not self.unfit

    @property
    def unfit(self) -> list[str]:
        """Lists the reasons not to release the model as private. This is the one test of that."""
        reasons = []
        if self.label != "formal":
            reasons.append(f"Its guarantee is {self.label}, not formal. {self.meaning}")
        elif self.overall.label != "formal":
            reasons.append(f"With its start, its guarantee is {self.overall.label}, not formal.")
        if self.private:
            reasons += self._leaks()
        return reasons

    @property
    def rounds(self) -> int:
        return sum(stage["rounds"] for stage in self.stages)

    @property
    def best_guess_bound(self) -> float:
        """Bounds how often an attacker guesses right at even odds, from epsilon and delta."""
        return 1 - (1 - self.delta) * math.exp(-self.epsilon) / (1 + math.exp(-self.epsilon))

    def as_approximate(self) -> "Guarantee":
        """Returns a copy with the label `approximate` wherever this one has `formal`."""
        return dataclasses.replace(
            self,
            label="approximate" if self.label == "formal" else self.label,
            executed=self.executed and self.executed.as_approximate(),
            composed=self.composed and self.composed.as_approximate(),
        )

    # The words, from the fewest to the most.

    def mark(self, stated: "Guarantee") -> str:
        """Gives the terms that differ from those `stated`, as " (delta: 1e-06)", or else ""."""
        given = stated._terms() if stated.private else {}
        own = [f"{name}: {text}" for name, text in self._terms().items() if text != given.get(name)]
        return f" ({'; '.join(own)})" if own and self.private else ""

    def brief(self, stated: "Guarantee") -> str:
        """Gives epsilon where the terms of `stated` are stated already."""
        if not self.private:
            return "no privacy"
        return f"epsilon {rounded_up(self.epsilon):g}{self.mark(stated)}"

    def _terms(self) -> dict[str, str]:
        return {
            "delta": f"{self.delta:.3g}",
            "guarantee": self.label,
            "adjacency": f"{self.adjacency.replace('_', ' ')} one user",
            "against": _TRUSTS[self.trust][0],
        }

    @property
    def conditions(self) -> str:
        """Gives all the terms but epsilon."""
        words = "delta {delta} (guarantee: {guarantee}; adjacency: {adjacency}; against: {against})"
        return words.format_map(self._terms())

    @property
    def legend(self) -> str:
        """States the terms for all the epsilons of a page or a command, or is "" if it has none."""
        return f"Unless marked, each epsilon is at {self.conditions}." if self.private else ""

    @property
    def terms(self) -> str:
        """Gives epsilon with its delta, label, adjacency and trust."""
        if not self.private:
            return "epsilon inf (guarantee: none)"
        return f"epsilon {rounded_up(self.epsilon):g} at {self.conditions}"

    def with_noise(self, stated: "Guarantee") -> str:
        """Gives the `brief`, the noise multiplier, and the epsilon together with any start."""
        line = self.brief(stated)
        if self.private and not self.search:
            line += f", noise multiplier {self.noise_multiplier:.4g}"
        if self.composed:
            line += f"; with its start, {self.composed.brief(stated)}"
        return line

    @property
    def one_line(self) -> str:
        """Gives `with_noise` and the terms, for an epsilon that stands alone."""
        return self.with_noise(self).replace(self.brief(self), self.terms, 1)

    @property
    def meaning(self) -> str:
        """Says what the label means for this run."""
        if self.label == "formal" and self.caveats:
            return "This epsilon is proven for the run that was executed, but with caveats."
        if self.label == "approximate" and (self.faults or self.search == Search()):
            return "The run that was executed may not have this epsilon."
        if self.executed and self.executed.population != self.population:
            return (
                f"{self.executed.population:,} users were trained with the noise of a deployment "
                f"of {self.population:,}. This epsilon belongs to that deployment, and the model "
                "that was trained does not have it."
            )
        return _LABELS[self.label]

    @property
    def statement(self) -> str:
        return " ".join([*self.scope_sentences(), *self.caveats])

    def in_plain_words(self, best_guess: float, outside: str = "this page") -> str:
        """Explains the guarantee to a newcomer, given `composition.best_guess` of it."""
        scope, claim = " ".join(self.scope_sentences()), self.overall
        if self.executed:
            return f"{scope} The run as executed has {self.executed.brief(self)}."
        if claim.label != "formal":
            return scope
        change, epsilon = _NEIGHBOURS[claim.adjacency], rounded_up(claim.epsilon)
        if epsilon > _LARGE_EPSILON:
            factor = math.floor(math.exp(_LARGE_EPSILON))
            effect = f"may make an outcome over {factor:,} times as likely, which rules out little"
        else:
            times = f"{rounded_up(math.exp(epsilon)):,g}"
            effect = f"makes no outcome more than {times} times as likely, plus {claim.delta:.3g}"
        right = rounded_up(100 * best_guess, 5 if best_guess > 0.99 else 3)
        count = ""
        if claim.adjacency == "add_or_remove" and self.states_the_count:
            count = (
                " The model file also states the number of users, and whoever knows how many "
                "others there are can tell from that for certain."
            )
        excluded = outside if self.search else f"{outside} or for the choice of settings"
        return (
            f"{scope} {change} {effect}. Whoever has the trained weights and everyone else's data, "
            "but not the seed, and guesses at even odds whether that was done, is right at most "
            f"{right:g}% of the time.{count} "
            f"{_TRUSTS[claim.trust][1]} That holds for the exported model, not for {excluded}."
        )

    def scope_sentences(self) -> Iterator[str]:
        """Yields sentences on what the epsilon is for, and whom it leaves out by design."""
        yield self.meaning
        if not self.private:
            return
        public = ["the class names"]
        if self.trust == "silo":
            public.insert(0, "the number of silos")
        if self.count_epsilon:
            cost = rounded_up(self.count_epsilon)
            yield f"The number of users is a noisy count, which took {cost:g} of the epsilon."
        else:
            declared = self.declared_population and not self.states_the_count
            public.insert(0, "the declared population" if declared else "the number of users")
        yield f"{', '.join(public).capitalize()} and the settings count as public."
        if self.search and self.search.best_run:
            yield (
                "This model is the best on validation data of a random number of runs, "
                f"{self.search.trials:,} on average. Its epsilon includes that choice, while the "
                "other runs and their number stay secret. The validation users are not protected."
            )
        if self.partition not in (None, "natural"):
            yield f"Its users are the simulated ones of the {self.partition} partition."
        if self.watched_validation:
            yield (
                "The epsilon is that of all the planned rounds. The validation users chose the "
                "round that was kept, and are not protected."
            )
        if any(run.public_start for run in (self, *self.earlier)):
            yield "The data behind its start was declared public, and is not protected."
        if self.composed:
            yield (
                "The epsilon counts its own rounds alone. A user who also took part in its start "
                f"has {self.composed.brief(self)}."
            )

    @property
    def caveats(self) -> list[str]:
        """Lists what could undo the guarantee, in one line each, to be shown as warnings."""
        if not all(run.as_executed.private for run in self.earlier):
            return ["The start has no guarantee. If its data is public, set model.start_is_public."]
        if not self.private:
            return []
        return [*self._doubts(), *self._leaks()]

    def _leaks(self) -> Iterator[str]:
        """Yields the ways in which the model gives away more than its epsilon says."""
        chain = (self, *self.earlier)
        if self.secret_seed is False:
            yield (
                "This run is an experiment: its seed is public, so anyone can repeat it and remove "
                "the noise. Leave seed unset for a model that you will release."
            )
        if any(run.secret_seed is False for run in self.earlier):
            yield "The start's seed is public, and whoever knows it can remove its noise."
        if self.delta > _LARGE_DELTA or self.delta * self.population >= 1:
            yield (
                f"A delta of {self.delta:.3g} is large: it allows exposing each user outright with "
                f"that chance. Set privacy.delta well below {_LARGE_DELTA} and 1/population."
            )
        if any(run.anonymous_validation for run in chain):
            yield (
                "The validation data chose the model without noise, and has no user ids. A "
                "training user with examples in it is not protected. Set data.val_clients instead."
            )
        if any(run.watched_validation for run in self.earlier):
            yield (
                "The start's validation users chose its round without noise, and are not protected "
                "if they train now. Start from a run with keep=last and no patience."
            )
        if any(run.chosen for run in chain):
            yield (
                "A sweep compared it with other runs, or took its settings from such a comparison, "
                "and its epsilon leaves out that choice. Train its settings again in a new folder "
                "and give the sweep to `statement --spent`, or use sweep.trials."
            )
        if any(run.public_overlap for run in chain):
            yield (
                "Some inputs in head.public_data are also in the training data, or nearly so, and "
                "reached the model without noise. Remove them from head.public_data."
            )
        if not all(run.secret_seed for run in chain):
            return  # An experiment is known to take the facts below from the data.
        if self.states_the_count and self.label == "formal":
            yield (
                "The model file states the true number of users, which tells whether one more took "
                "part. Train it again in a new folder, which takes a noisy count."
            )
        unscreened = [run for run in chain if not run.screened]
        if any(not r.declared_classes or r.trust == "silo" or r.public_data for r in unscreened):
            yield (
                "An earlier release did not check whether its classes, its number of silos or its "
                "public data give a user away. Train it again in a new folder."
            )

    def _doubts(self) -> Iterator[str]:
        """Yields what the epsilon assumes or leaves out, in this run and in its start."""
        if self.faults:
            yield (
                f"This run has an older format, in which {', and '.join(self.faults)}. Its epsilon "
                "is not a proven bound, and the true one may be many times as large. Train it "
                "again in a new folder before you release the model."
            )
        if self.search == Search():
            yield (
                "This run lost a random search. Its epsilon leaves that out, and the search's "
                "holds only while it stays secret. Use the model in `release`."
            )
        if any(run.public_data for run in (self, *self.earlier)):
            yield (
                "The inputs in head.public_data reached the model without noise. They are not "
                "protected, even where they are also a training user's examples."
            )
        if any(run.at_sites for run in (self, *self.earlier)):
            yield (
                "Real sites trained it. The epsilon assumes that each user is at one node, that "
                "the nodes ran the exported app, and that whether and when a node answers does not "
                "depend on its data. A node of one user hides that user's data, but not that it "
                "took part. A stated number of silos is the planned one."
            )
        if any(run.regrouped for run in (self, *self.earlier)):
            yield (
                "The start may have grouped examples into users in another way, and if the two "
                "then share examples, neither epsilon holds."
            )
        if faults := dict.fromkeys(fault for run in self.earlier for fault in run.faults):
            yield (
                f"The start has an older format, in which {', and '.join(faults)}. Its true "
                "epsilon may be many times its own."
            )


# The fields beside the terms, with their defaults.
_FACTS = {field.name: field.default for field in dataclasses.fields(Guarantee)[len(TERMS) :]}


def commonest_terms(claims: Iterable[Guarantee]) -> Guarantee:
    """Picks the guarantee whose terms to state, so that the fewest epsilons need a mark."""
    private = [claim for claim in claims if claim.private]
    counts = collections.Counter(claim.conditions for claim in private)
    none = Guarantee(math.inf, 0, "none", "add_or_remove", "central")
    return max(private, key=lambda claim: counts[claim.conditions], default=none)


def _checked_stage(stage: Json) -> Json:
    return {key: stage[key] for key in STAGE_KEYS} | stage
