"""Fits a run to its folder, which is new or holds the same run, stopped or finished.

All that has to do with locks and with several processes is here. Of those, only the leader has a
folder. The others have None, and learn from the leader what they need.
"""

import contextlib
import dataclasses
import importlib.metadata
import secrets
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from fedjax_dp import __version__, files
from fedjax_dp.aliases import Json, Params, PathLike
from fedjax_dp.config.schema import Config, non_default
from fedjax_dp.engine import hardware, hosts
from fedjax_dp.engine.hardware import Hardware
from fedjax_dp.engine.packing import Layout, Shape
from fedjax_dp.engine.round import Job, State, initial_state, of_member
from fedjax_dp.errors import DivergedError, log
from fedjax_dp.guarantee import Guarantee
from fedjax_dp.plugins import Code
from fedjax_dp.privacy.count import Count
from fedjax_dp.privacy.plan import Plan
from fedjax_dp.run import build, claim, settings
from fedjax_dp.run.build import Data, Setup
from fedjax_dp.run.journal import Journals, MakeJournal
from fedjax_dp.storage import migrate
from fedjax_dp.storage.rundir import RunDir, open_run

_ONLY_SCORED = ("the val data", "the test data")
_BACKBONE, _ALGORITHM = "the backbone's code", "the algorithm's code"


class Run(NamedTuple):
    """A run that is planned and checked.

    Attributes:
        folder: where it is written, or None if it is computed only for the others' sake.
        record: the run.json that it resumes from, or {}.
        contents: digests of the data, weights and code that its config led to.
    """

    config: Config
    folder: RunDir | None
    record: Json
    seed: int
    plan: Plan
    guarantee: Guarantee
    contents: dict[str, str]
    count: Count | None = None  # type: ignore[assignment]


@contextlib.contextmanager
def opened(config: Config, workdir: PathLike) -> Iterator[tuple[Config, Hardware, RunDir | None]]:
    """Joins any other processes, locks the folder, and refuses one that holds other settings.

    Yields:
        The config with its algorithm's own settings and a stored run's defaults, the devices, and
        the folder.
    """
    machine = hardware.start(config.engine, config.trains_on_images)
    with hosts.watched(), contextlib.ExitStack() as stack, jax.default_device(machine.devices[0]):
        with hosts.share_errors():  # Only now, since the user's file may start JAX.
            config = settings.with_own_defaults(config)
        hosts.require_same(config.defining())
        with hosts.share_errors():
            folder = stack.enter_context(open_run(workdir)) if hosts.leads() else None
        record = record_in(folder)
        config = migrate.config_to_resume(config, record)
        with hosts.share_errors():
            if folder:
                folder.require_same("settings", config.defining())
                migrate.require_resumable(folder)
        yield config, with_stored_devices(machine, config, record), folder


def with_stored_devices(machine: Hardware, config: Config, record: Json) -> Hardware:
    """Divides a CPU into no more devices than a stored run had, so that it keeps its shapes."""
    if not record or not machine.is_cpu or config.engine.num_devices or config.engine.coordinator:
        return machine
    return Hardware(machine.devices[: record["placement"]["devices"]])


def record_in(folder: RunDir | None) -> Json:
    """Returns the folder's run.json, or {} for a new run."""
    return hosts.broadcast(folder.record if folder else {})


def finished_by_an_earlier_release(folder: RunDir | None) -> bool:
    """Says whether there is nothing to do or to compare: that release read its data otherwise."""
    finished = hosts.broadcast(bool(folder and folder.finished and migrate.is_older(folder.record)))
    if finished:
        log.warning(
            "An earlier release finished this run, so its data is not compared with today's. For "
            "other data, use a new --workdir."
        )
    return finished


def seed_of(config: Config, folder: RunDir | None) -> int:
    """Returns the given seed, the secret of a run that resumes, or a new secret."""
    if not config.secret:
        return config.seed or 0
    with hosts.share_errors():
        secret = folder.secret_seed() if folder and not folder.finished else secrets.randbits(256)
    return hosts.broadcast(secret)


def planned(
    setup: Setup, config: Config, folder: RunDir | None, seed: int, data: Data | None = None
) -> Run:
    """Calibrates a run's noise, or takes that of the run in `folder`, and words its guarantee.

    It refuses a run that is not safe, a folder that holds another run, and processes that disagree.
    `data` takes the place of `setup.data` for a run with another noisy count.
    """
    data, record = data or setup.data, record_in(folder)
    with hosts.share_errors():
        claim.check(config, data, resumes=bool(record))
        plan, contents = build.make_plan(config, data, setup, record), contents_of(setup, record)
        if folder:
            folder.require_same("contents", contents)
        guarantee = claim.guarantee_of(config, plan, data, seed)
    if record:  # It stays as it was checked when it began, and as a sweep has marked it since.
        facts = {
            fact: record.get("privacy", {}).get(fact, False) for fact in ("screened", "chosen")
        }
        guarantee = dataclasses.replace(guarantee, **facts)
    noise = files.digest([plan.noise_multipliers, plan.correlation])
    hosts.require_same(contents | {"the noise": noise})
    count = build.used_count(config, data)
    return Run(config, folder, record, seed, plan, guarantee, contents, count)


def all_finished(runs: Sequence[Run]) -> bool:
    return hosts.broadcast(not _unfinished(runs))


def job_of(setup: Setup, runs: Sequence[Run]) -> tuple[Job, list[Run]]:
    """Puts the runs side by side, in the shapes that they had if they resume.

    The runs come back with one more fact in their guarantees, which only the features can show:
    whether their public data is also training data.
    """
    record = runs[min(_unfinished(runs), default=0)].record
    layouts: list[Layout] = []
    if record.get("placement") == _placement(setup):
        layouts = [tuple(Shape(*shape) for shape in layout) for layout in record["layouts"]]
    elif record:
        log.info("The devices or their blocks have changed, so the run will round differently.")
    members = [
        build.member_of(run.config, run.plan, fingerprint(run.config, run.contents, run.plan))
        for run in runs
    ]
    with hosts.share_errors():
        job = build.make_job(setup, members, runs[0].seed, layouts)
    claims = (dataclasses.replace(r.guarantee, public_overlap=setup.public_overlap) for r in runs)
    return job, [run._replace(guarantee=next(claims)) for run in runs]


@contextlib.contextmanager
def begun(
    setup: Setup, runs: Sequence[Run], job: Job, make_journal: MakeJournal
) -> Iterator[Journals]:
    """Writes what each unfinished run must match if it is resumed, and opens its journal."""
    with contextlib.ExitStack() as stack:
        journals = {}
        for member, folder in _unfinished(runs).items():
            run = runs[member]
            if (folder.path / "summary.json").exists():
                log.warning("The model or the summary in %s is damaged. Restoring it.", folder.path)
            secret = run.seed if run.config.secret else None
            folder.begin(dataclasses.asdict(run.config), _new_record(setup, run, job), secret)
            journal = make_journal(folder, run.plan, run.config)
            journals[member] = stack.enter_context(contextlib.closing(journal))
        yield journals


def restored(job: Job, params: Params, journals: Journals) -> State:
    """Returns the newest state of which every journal has a checkpoint, or else the first state.

    That is the state after any rounds that choose the layer, which have no checkpoints.
    """
    state = _newest_checkpoint(job, params, journals) if journals else None
    done, plan = hosts.broadcast(int(state.round[0]) if state else 0), job.members[0].plan
    for journal in journals.values():
        journal.rewind(done)
    stage = plan.stage_index(max(plan.choosing_rounds, done - 1))
    return hosts.broadcast_arrays(state or initial_state(job, params, stage))


def outcome(folder: RunDir | None) -> Json:
    """Returns the summary of a run that has ended, or raises the reason why it was given up."""
    if folder and folder.diverged:
        raise DivergedError(folder.diverged)
    return hosts.broadcast(folder.summary() if folder else {})


def _unfinished(runs: Sequence[Run]) -> dict[int, RunDir]:
    return {i: run.folder for i, run in enumerate(runs) if run.folder and not run.folder.finished}


def _newest_checkpoint(job: Job, params: Params, journals: Journals) -> State | None:
    rounds = set.intersection(*(set(journal.saved_rounds()) for journal in journals.values()))
    for done in sorted(rounds, reverse=True):
        first = initial_state(job, params, job.members[0].plan.stage_index(done - 1))
        like = of_member(first, slice(1))
        states = {member: journal.restore(done, like) for member, journal in journals.items()}
        if all(states.values()):  # A damaged checkpoint gives None.
            log.info("Resuming after round %d.", done)
            # A member without a journal borrows another's state, and its results are ignored.
            members = [states.get(i, states[min(states)]) for i in range(len(job.members))]
            return jax.tree.map(lambda *leaves: np.concatenate(leaves), *members)
    return None


# What defines a run. It must be the same for the run to resume, and it keys the run's noise.


def contents_of(setup: Setup, record: Json) -> dict[str, str]:
    """Digests the data, weights and code that the config led to.

    The user's own code keeps the digest in a resumed run's `record`, if only an upgrade changed it.
    """
    config, data, network = setup.config, setup.data, setup.network
    contents = data.dataset.digests | {
        "the weights": network.digest if network else "",
        _BACKBONE: network.name if network else "",
    }
    if config.privacy.trust == "silo":  # Their number scales the noise.
        contents["the silos"] = files.digest(len(data.dataset.silos))
    if data.public:
        contents["the public data"] = data.public.digest
    if data.start:
        contents["the start"] = data.start.digest
    for name, code in _own_code(setup).items():
        earlier = record.get("contents", {}).get(name) or code.lowered
        same = earlier == code.lowered or _is_unedited(name, code, record["code"].get(name))
        contents[name] = earlier if same else code.lowered
    return contents


def fingerprint(config: Config, contents: dict[str, str], plan: Plan) -> str:
    """Digests a run, to keep its noise apart from that of other runs with the same seed.

    Settings at their default are left out, so that adding a setting changes no existing result.
    """
    trained_on = {name: digest for name, digest in contents.items() if name not in _ONLY_SCORED}
    noise = [plan.population, plan.noise_multipliers, *plan.correlation]
    shaping = non_default(config.shaping_the_rounds())
    if isinstance(config.layer, str):  # `auto` is `last`, but for stages that show in `noise`.
        shaping.pop("model.layer", None)
    return files.digest([shaping, [trained_on, *noise]])


def _new_record(setup: Setup, run: Run, job: Job) -> Json:
    """Returns the content of run.json."""
    codes = _own_code(setup).items()
    return {
        "settings": run.config.defining(),
        "privacy": run.guarantee.to_json(),
        "count": run.count,
        "layer": setup.network.layer if setup.network else "last",
        "unread": sorted(settings.unread_by_method(run.config)),
        "contents": run.contents,
        "code": {name: code._asdict() | {"lowered_by": _toolchain()} for name, code in codes},
        "noise_multipliers": run.plan.noise_multipliers,
        "rounds": [stage.rounds for stage in run.plan.stages],
        "correlation": run.plan.correlation,
        "placement": _placement(setup),
        "layouts": [placement.layout for placement in job.placements],
    }


def _placement(setup: Setup) -> Json:
    """Describes where a run is computed. Saved layouts are used again only in the same place."""
    return {
        "devices": len(setup.hardware.devices),
        "processes": jax.process_count(),
        "block_size": setup.config.engine.block_size,
        "executors": [type(executor).__name__ for executor in setup.executors],
    }


def _own_code(setup: Setup) -> dict[str, Code]:
    network, computation = setup.network, setup.executors[-1].computation
    codes = {_BACKBONE: network and network.code, _ALGORITHM: computation.code}
    return {name: code for name, code in codes.items() if code}


def _is_unedited(name: str, code: Code, earlier: Json | None) -> bool:
    if earlier is None:  # The guarantee holds for any code.
        log.warning("This run's folder cannot show that %s is unedited. Going on as if so.", name)
        return True
    if earlier["lowered_by"] == _toolchain():
        return earlier["lowered"] == code.lowered
    return earlier["written"] == code.written


def _toolchain() -> str:
    """Digests all that can change how the same code lowers: versions, backend and JAX's flags."""
    versions = [__version__, jax.__version__, *map(importlib.metadata.version, ("flax", "optax"))]
    sample = jax.jit(lambda x: jax.nn.softmax(x @ x)).lower(jax.ShapeDtypeStruct((2, 2), "float32"))
    return files.digest([versions, jax.default_backend(), sample.as_text()])
