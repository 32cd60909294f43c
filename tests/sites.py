"""A pooled data set and its sites, and a federation of them inside one process."""

import numpy as np
import safetensors.numpy

import fedjax_dp
import helpers
from fedjax_dp.federation import messages, node, recipes, server
from fedjax_dp.federation.node import Node

USERS, CLASSES = 24, ["cat", "dog, old", "eel"]
CONFIG = {
    "model.backbone": "none",
    "data.classes": 'cat,"dog, old",eel',
    "data.silo_column": "site",
    "privacy.declared_population": 25,
    "privacy.sampling": "full",
    "privacy.noise_multiplier": 0,
    "client.batch_size": 3,  # Of a user's four examples, so that the shuffling counts.
    "server.learning_rate": 0.1,
    "server.eps": 1e-3,
    "rounds": 3,
    "seed": 0,
    "engine.num_devices": 1,
}


def arrays(sites=2):
    found = helpers.named(helpers.feature_arrays(USERS), CLASSES)
    return found | {"train_site": found["train_client"] % sites}


def exported(folder, changes, pooled=None):
    """Simulates in folder/simulated, exports to folder/app, and returns each site's options."""
    pooled = pooled or arrays()
    path = helpers.save_npz(folder / "pooled.npz", pooled)
    if changes.get("privacy.trust") == "silo":
        changes = changes | {"privacy.declared_silos": len(set(pooled["train_site"]))}
    fedjax_dp.train(CONFIG | {"data.path": path} | changes, folder / "simulated")
    fedjax_dp.export(folder / "simulated", format="flower", out=folder / "app")
    options = []
    for site in np.unique(pooled["train_site"]):
        rows = pooled["train_site"] == site
        own = {key: pooled[key][rows] for key in ("train_x", "train_y", "train_client")}
        options.append(
            {
                "recipe": str(folder / "app/recipe.json"),
                "workdir": str(folder / f"site{site}"),
                "data.path": helpers.save_npz(folder / f"site{site}.npz", own),
                "engine.num_devices": 1,
            }
        )
    return options


def recipe_in(folder):
    return recipes.read(folder / "app/recipe.json")


def trained(folder, ask, workdir=None, nodes=1, **options):
    own = {"engine.num_devices": 1} | options
    return server.train(recipe_in(folder), workdir or folder / "run", ask, own, nodes)


def asking(nodes):
    nodes = [each if isinstance(each, Node) else Node.of(each) for each in nodes]
    return lambda request: {i: each.answer(request) for i, each in enumerate(nodes)}


def responding(options):
    """As on Flower: a new node for each request, and a refusal as text."""
    return lambda request: {f"site{i}": node.respond(own, request) for i, own in enumerate(options)}


def after_the_check(ask):
    """Has one node pass the check, so that `ask` gets only the rounds."""
    return lambda request: ask(request) if messages.header_of(request)["round"] else {0: request}


def leaves(message):
    found = safetensors.numpy.load(message.partition(b"\n")[2])
    return [found[str(i)] for i in range(len(found))]


def edited(message, arrays=None, **header):
    """With other header fields, and other `arrays` by their place."""
    own = [(arrays or {}).get(i, leaf) for i, leaf in enumerate(leaves(message))]
    return messages.encode(messages.header_of(message) | header, own)


def assert_same_model(found, wanted):
    found, wanted = helpers.tensors(found), helpers.tensors(wanted)
    assert found.keys() == wanted.keys() and np.abs(wanted["head/kernel"]).max() > 0.01
    for name, tensor in wanted.items():
        np.testing.assert_allclose(found[name], tensor, rtol=1e-3, atol=1e-4, err_msg=name)
