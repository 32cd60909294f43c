import jax
import jax.numpy as jnp
import optax

import fedjax_dp


def client(logits, params, user, settings):
    def loss(params):
        losses = optax.softmax_cross_entropy_with_integer_labels(logits(params, user.x), user.y)
        return losses.mean(where=user.real)

    value, gradient = jax.value_and_grad(loss)(params)
    return gradient, value


def update(params, momentum, mean, settings):
    beta, rate = settings["server.beta1"], settings["server.learning_rate"]
    momentum = jax.tree.map(lambda m, g: beta * m + (1 - beta) * g, momentum, mean)
    return jax.tree.map(lambda p, m: p - rate * jnp.sign(m), params, momentum), momentum


SIGNUM = fedjax_dp.Algorithm(client, update, init=optax.tree.zeros_like)
