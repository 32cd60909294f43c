"""Flower as the transport. This is the only module that imports it.

Flower starts a process for each message, so a node imports no more than it needs.
"""

import functools
import time
from pathlib import Path

from flwr.app import Array, ArrayRecord, Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from fedjax_dp.errors import InputError, log

_KEY = "fedjax_dp"
_REFUSED = 2  # Flower's code for an error in the app.


def client_app() -> ClientApp:
    """Makes the nodes' app. It reads the operator's --node-config, and not the run's config."""
    app = ClientApp()

    @app.train()
    def train(message: Message, context: Context) -> Message:
        from fedjax_dp.federation import node

        reply = node.respond(context.node_config, _unpacked(message))
        if isinstance(reply, str):
            return Message(Error(_REFUSED, reply), reply_to=message)
        return Message(_packed(reply), reply_to=message)

    return app


def server_app(recipe: Path) -> ServerApp:
    """Makes the server's app, for the recipe in that file."""
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        from fedjax_dp.federation import recipes, server

        options = dict(context.run_config)
        workdir, nodes, timeout = (options.pop(key) for key in ("workdir", "nodes", "timeout"))
        if not workdir or not nodes:
            raise InputError(
                "The server needs its run folder, and the number of nodes to wait for: "
                """--run-config "workdir='DIR' nodes=N"."""
            )
        if not float(timeout) > 0:
            raise InputError(f"timeout must be a number of seconds above 0, not {timeout}.")
        wait = functools.cache(functools.partial(_wait_for, grid, int(nodes)))

        def ask(request: bytes) -> dict[object, bytes | str]:
            wait()  # Before the first request only.
            return _replies(grid, request, float(timeout))

        given = {key: value for key, value in options.items() if value != ""}
        server.train(recipes.read(recipe), str(workdir), ask, given, int(nodes))
        log.info("The run is finished, in %s.", workdir)

    return app


def _wait_for(grid: Grid, nodes: int) -> None:
    log.info("Waiting until %d nodes are connected. To go on with fewer, lower `nodes`.", nodes)
    while len(list(grid.get_node_ids())) < nodes:
        time.sleep(1)


def _replies(grid: Grid, request: bytes, timeout: float) -> dict[object, bytes | str]:
    """Asks all connected nodes. The request expires with its round, so a late node skips it."""
    names = {
        node.node_id: f"{node.name} ({node.node_id})" if node.name else str(node.node_id)
        for node in grid.get_nodes()
    }
    content = _packed(request)
    sent = [Message(content, node, "train", ttl=timeout) for node in names]
    received = list(grid.send_and_receive(sent, timeout=timeout)) if sent else []
    replies = {reply.metadata.reply_to_message_id: reply for reply in received}

    def outcome(reply: Message | None) -> bytes | str:
        if reply is None:
            return f"No answer came within {timeout:g} seconds."
        return str(reply.error.reason) if reply.has_error() else _unpacked(reply)

    return {
        names[m.metadata.dst_node_id]: outcome(replies.get(m.metadata.message_id)) for m in sent
    }


def _packed(message: bytes) -> RecordDict:
    """Wraps a message as an array, which Flower sends in chunks."""
    array = Array("uint8", (len(message),), "bytes", message)
    return RecordDict({_KEY: ArrayRecord({_KEY: array})})


def _unpacked(message: Message) -> bytes:
    """Unwraps a message. Anything else gives no bytes, which a reader refuses as damaged."""
    record = message.content.array_records.get(_KEY)
    return bytes(record[_KEY].data) if record and _KEY in record else b""
