"""Simulates user-level differentially private federated fine-tuning of pretrained image models.

    config = fedjax_dp.load_config("quickstart", {"privacy.epsilon": 4})
    summary = fedjax_dp.train(config, "runs/first")

The names in `__all__` are the public interface. Submodules are internal.
"""

import importlib
import os
from typing import TYPE_CHECKING

from fedjax_dp.errors import DivergedError, InputError

if TYPE_CHECKING:
    from fedjax_dp.config.loading import load_config as load_config
    from fedjax_dp.exporting.export import export as export
    from fedjax_dp.methods.own import Algorithm as Algorithm
    from fedjax_dp.methods.parts import local_sgd as local_sgd
    from fedjax_dp.methods.parts import server_init as server_init
    from fedjax_dp.methods.parts import server_update as server_update
    from fedjax_dp.models.backbone import Backbone as Backbone
    from fedjax_dp.reporting.pages import report as report
    from fedjax_dp.run.build import describe_data as describe_data
    from fedjax_dp.run.train import train as train
    from fedjax_dp.simulation import dp_fedavg as dp_fedavg
    from fedjax_dp.sweeps.forecast import forecast as forecast
    from fedjax_dp.sweeps.sweep import sweep as sweep
    from fedjax_dp.tools.audit import audit as audit
    from fedjax_dp.tools.dry_run import dry_run as dry_run
    from fedjax_dp.tools.inference import evaluate as evaluate
    from fedjax_dp.tools.inference import predict as predict
    from fedjax_dp.tools.planning import plan_privacy as plan_privacy
    from fedjax_dp.tools.statement import statement as statement

__version__ = "0.4.0"

# This thread of pyarrow's would open a second malloc arena, which slows training on images.
os.environ.setdefault("JE_ARROW_MALLOC_CONF", "background_thread:false")

# Imported on first use, since JAX and the accountant take seconds to load.
_HOMES = {
    "Algorithm": "methods.own",
    "Backbone": "models.backbone",
    "audit": "tools.audit",
    "describe_data": "run.build",
    "dp_fedavg": "simulation",
    "dry_run": "tools.dry_run",
    "evaluate": "tools.inference",
    "export": "exporting.export",
    "forecast": "sweeps.forecast",
    "load_config": "config.loading",
    "local_sgd": "methods.parts",
    "plan_privacy": "tools.planning",
    "predict": "tools.inference",
    "report": "reporting.pages",
    "server_init": "methods.parts",
    "server_update": "methods.parts",
    "statement": "tools.statement",
    "sweep": "sweeps.sweep",
    "train": "run.train",
}
__all__ = ["DivergedError", "InputError", *_HOMES]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'fedjax_dp' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fedjax_dp.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
