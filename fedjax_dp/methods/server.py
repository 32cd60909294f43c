"""The server optimisers of Reddi et al. (2021), from optax."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax


class ServerOptions(NamedTuple):
    """The settings that shape the compiled program."""

    optimizer: str
    rounds: int
    schedule: str = "constant"
    warmup_rounds: int = 0
    eps_placement: str = "corrected"


class ServerRates(NamedTuple):
    """The settings that are traced."""

    learning_rate: Any
    beta1: Any = 0.9
    beta2: Any = 0.999
    eps: Any = 1e-8
    momentum: Any = 0.0
    weight_decay: Any = 0.0


def server_optimizer(options: ServerOptions, rates: ServerRates) -> optax.GradientTransformation:
    """Takes minus the mean delta as its gradient. Weight decay is decoupled, as in AdamW."""
    return optax.chain(
        _direction(options, rates),
        optax.add_decayed_weights(rates.weight_decay),
        optax.scale_by_schedule(_schedule(options)),
        optax.scale(-rates.learning_rate),
    )


def _direction(options: ServerOptions, rates: ServerRates) -> optax.GradientTransformation:
    # Accumulators start from zero, because optax's defaults would swamp a clipped update.
    match options.optimizer:
        case "adam" if options.eps_placement == "uncorrected":
            # Keras adds eps before the bias correction, which makes it much larger early on.
            return optax.inject_hyperparams(optax.scale_by_adam, static_args=("b1", "b2"))(
                b1=rates.beta1,
                b2=rates.beta2,
                eps=lambda count: rates.eps / jnp.sqrt(1 - rates.beta2 ** (count + 1)),
            )
        case "adam":
            return optax.scale_by_adam(rates.beta1, rates.beta2, rates.eps)
        case "yogi":
            return optax.scale_by_yogi(
                rates.beta1, rates.beta2, rates.eps, initial_accumulator_value=0.0
            )
        case "adagrad":
            return optax.scale_by_rss(initial_accumulator_value=0.0, eps=rates.eps**2)
        case "sgd":
            return optax.trace(rates.momentum)
    raise ValueError(f"Unknown optimizer {options.optimizer!r}")


def _schedule(options: ServerOptions) -> optax.Schedule:
    """The factor on the learning rate. It is above zero in every round, since each one is paid."""
    warmup, decay = options.warmup_rounds, max(1, options.rounds - options.warmup_rounds)
    after = {
        "constant": optax.constant_schedule(1.0),
        "cosine": optax.cosine_decay_schedule(1.0, decay),
        "linear": optax.linear_schedule(1.0, 0.0, decay),
    }[options.schedule]
    if warmup == 0:
        return after
    return optax.join_schedules(
        [optax.linear_schedule(1 / (warmup + 1), 1, warmup), after], [warmup]
    )
