"""A real SuperLink, SuperNodes and nginx, as processes on loopback."""

import contextlib
import http.client
import json
import os
import re
import shlex
import shutil
import socket
import sqlite3
import ssl
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import fedjax_dp
import helpers
import sites
from fedjax_dp.federation.ledger import open_ledger

pytestmark = pytest.mark.slow
pytest.importorskip("flwr")
HOST = "127.0.0.1"
# It keeps no state but the model, so that the simulator can go on from one with fewer sites.
FEDAVG = {"privacy.trust": "silo", "privacy.clip_quantile": 0, "client.batch_size": 4}
FEDAVG |= {"server.optimizer": "sgd", "server.learning_rate": 1}


class Flower:
    """The processes, each with its log and its home in `folder`."""

    def __init__(self, folder, stack):
        self.folder, self._stack, self.port = folder, stack, free_port()
        self.env = os.environ | {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "PYTHONPATH": os.pathsep.join([str(helpers.ROOT), os.environ.get("PYTHONPATH", "")]),
            "XLA_FLAGS": helpers.XLA_FLAGS,
            "FEDJAX_DP_CACHE": str(folder / "cache"),
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
            "NO_PROXY": HOST,
        }

    def start(self, name, *command):
        log = self._stack.enter_context((self.folder / f"{name}.log").open("a"))
        env = self.env | {"FLWR_HOME": str(self.folder / f"{name}_home")}
        process = subprocess.Popen(command, env=env, stdout=log, stderr=log, cwd=self.folder)
        self._stack.callback(kill, process)
        return process

    def start_link(self, command, connection):
        (home := self.folder / "cli_home").mkdir(exist_ok=True)
        (home / "config.toml").write_text(connection)
        self.link = self.start("link", *command)
        self.until(lambda: listens(self.port))

    def start_node(self, name, options, command):
        config = " ".join(f"{key}={json.dumps(value)}" for key, value in options.items())
        return self.start(name, *command, f"--port={free_port()}", f"--node-config={config}")

    def start_without_keys(self, options):
        address = f"{HOST}:{self.port}"
        link = ["flower-superlink", "--insecure", "--database=link.db", f"--port={self.port}"]
        self.start_link(link, f'[superlink.study]\naddress = "{address}"\ninsecure = true\n')
        node = ["flower-supernode", "--insecure", f"--superlink={address}"]
        return [self.start_node(f"node{i}", own, node) for i, own in enumerate(options)]

    def flwr(self, *arguments):
        assert self.start("cli", "flwr", *map(str, arguments)).wait(600) == 0, self.logs()

    def run(self, config=""):
        self.flwr("run", "app", "study", f"--run-config=workdir='{self.folder / 'run'}' {config}")

    def stored(self, query):
        """Reads the SuperLink's database, which alone has the server's log."""
        with contextlib.closing(sqlite3.connect(self.folder / "link.db", timeout=60)) as database:
            return [value for (value,) in database.execute(query)]

    def until(self, condition):
        deadline = time.monotonic() + 600
        while not condition():
            assert self.link.poll() is None and time.monotonic() < deadline, self.logs()
            time.sleep(0.2)

    def until_written(self, *names):
        def written():
            assert not self.stored("select details from task where details like '%exception%'")
            return all((self.folder / name).exists() for name in names)

        self.until(written)

    def logs(self):
        return "\n".join(f"{p}\n{p.read_text()[-3000:]}" for p in self.folder.glob("*.log"))


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def free_port():
    with socket.create_server((HOST, 0)) as server:
        return server.getsockname()[1]


def family(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        if process.poll() is None:
            own = psutil.Process(process.pid)
            return [own, *own.children(recursive=True)]
    return []


def kill(process):
    for each in family(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()
    process.wait()


@pytest.fixture
def flower(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Flower(tmp_path, stack)


def test_three_silos_train_the_simulators_model_through_two_kills(flower, tmp_path):
    pooled = sites.arrays(3)
    options = sites.exported(tmp_path, FEDAVG, pooled)
    nodes = flower.start_without_keys(options)
    flower.run()

    # The last node dies once it is asked for round 3. The server dies while it waits for that node.
    flower.until_written("run/releases/2.bin")
    kill(nodes[2])
    flower.until_written("site0/answers/3.bin", "site1/answers/3.bin")
    (server,) = [each for each in family(flower.link) if "flwr-serverapp" in str(each.cmdline())]
    server.kill()
    assert len(list(tmp_path.glob("*/*/3.bin"))) == 2
    spent = {path: path.read_bytes() for path in tmp_path.glob("*/*/*.bin") if path.stem.isdigit()}
    assert len(spent) == 8 + 2

    flower.run("nodes=2 timeout=120")
    flower.until_written("run/summary.json")
    assert {path: path.read_bytes() for path in spent} == spent
    assert [row["unprotected"]["nodes"] for row in helpers.metrics(tmp_path / "run")] == [3, 3, 2]

    config = sites.CONFIG | FEDAVG
    fedjax_dp.train(config | {"rounds": 2}, tmp_path / "all", data=pooled)
    left = {k: v[pooled["train_site"] < 2] for k, v in pooled.items() if k.startswith("train")}
    start = {"rounds": 1, "model.start": tmp_path / "all", "model.start_is_public": True}
    fedjax_dp.train(config | start, tmp_path / "two", data=left)
    sites.assert_same_model(tmp_path / "run", tmp_path / "two")


@pytest.mark.thorough
def test_a_late_node_skips_the_round_that_it_missed_and_catches_up(flower, tmp_path):
    flower.start_without_keys(sites.exported(tmp_path, FEDAVG))
    flower.until(lambda: flower.stored("select status from node") == ["online"] * 2)
    with open_ledger(tmp_path / "site1/answers"):  # This holds that node up in its check.
        flower.run("nodes=1 timeout=45")
        flower.until_written("run/releases/1.bin")
    flower.until_written("run/summary.json")
    assert sorted(path.name for path in tmp_path.glob("site1/answers/*.bin")) == ["2.bin", "3.bin"]
    assert [row["unprotected"]["nodes"] for row in helpers.metrics(tmp_path / "run")] == [1, 2, 2]


class Manual:
    """The commands and the connection of docs/federation.md, with a test's places and ports."""

    def __init__(self, flower):
        self.port = free_port()
        self._places = {"server.example.org": HOST, "/etc/study": str(flower.folder)}
        self._places |= {"listen 8443": f"listen {HOST}:{self.port}", ":8443": f":{self.port}"}
        self._places |= {":8000": f":{flower.port}", "=8000": f"={flower.port}"}
        self._text = self.here((helpers.ROOT / "docs/federation.md").read_text())
        self.connection = re.search(r"(?s)```toml\n(.*?)```", self._text)[1]

    def here(self, text):
        return re.sub("|".join(self._places), lambda found: self._places[found[0]], text)

    def command(self, program):
        (line,) = re.findall(f"(?m)^{program} .*", self._text.replace("\\\n", ""))
        return [word for word in shlex.split(line) if not word.startswith("--node-config")]


def fetch(flower, port, path, method="POST", body=b""):
    context = ssl.create_default_context(cafile=flower.folder / "server.pem")
    with contextlib.closing(http.client.HTTPSConnection(HOST, port, context=context)) as client:
        client.request(method, path, body, {"Content-Type": "application/protobuf"})
        response = client.getresponse()
        return response.status, response.read()


def assert_only_the_nodes_routes_are_open(flower, manual):
    routes = json.loads(fetch(flower, flower.port, "/openapi.json", "GET")[1])["paths"]
    assert "/v1/control/start-run" in routes and "/v1/fleet/pull-messages" in routes
    for path, methods in routes.items():
        for method in methods:  # A node's route gets as far as asking for the node's key.
            wanted = 401 if path.startswith("/v1/fleet/") else 403
            assert fetch(flower, manual.port, path, method.upper())[0] == wanted, path
    for way in (
        "../",
        "%2e%2e/",
        "..%2f",
        "%252e%252e%252f",
        "get-run/../../",
        "get-run%0a/../../",
    ):
        assert fetch(flower, manual.port, f"/v1/fleet/{way}control/start-run")[0] == 403, way

    from flwr.common.constant import FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE as CHUNK
    from flwr.proto.message_pb2 import PushObjectRequest

    chunk = PushObjectRequest(object_content=bytes(CHUNK)).SerializeToString()
    assert fetch(flower, manual.port, "/v1/fleet/push-object", body=chunk)[0] == 401

    (home := flower.folder / "site_cli_home").mkdir()
    way_in = manual.connection.replace(f":{flower.port}", f":{manual.port}")
    (home / "config.toml").write_text(way_in)
    assert flower.start("site_cli", "flwr", "run", "app", "study").wait(600) != 0
    assert "403" in (flower.folder / "site_cli.log").read_text()
    assert not flower.stored("select run_id from run")


@pytest.mark.skipif(not all(map(shutil.which, ["openssl", "nginx"])), reason="It runs both.")
def test_the_documented_set_up_keeps_sites_from_starting_apps_and_trains_through_a_restart(
    flower, tmp_path
):
    changes = {"algorithm": "whitened", "head.rounds": 1, "privacy.noise_multiplier": None}
    options, manual = sites.exported(tmp_path, changes), Manual(flower)
    (tmp_path / "nginx.conf").write_text(manual.here((tmp_path / "app/nginx.conf").read_text()))
    assert flower.start("openssl", *manual.command("openssl")).wait(600) == 0
    flower.start_link(manual.command("flower-superlink"), manual.connection)
    flower.start("nginx", *manual.command("nginx"))
    flower.until(lambda: listens(manual.port))
    assert_only_the_nodes_routes_are_open(flower, manual)

    for name, own in zip(("north", "south"), options, strict=True):
        private, public = ssh_keys(tmp_path / name)
        register = manual.command("flwr supernode")[1:]
        flower.flwr(*(w.replace("north", name).replace("site.pub", public.name) for w in register))
        key = f"--auth-supernode-private-key={private}"
        flower.start_node(name, own, [*manual.command("flower-supernode"), key])

    flower.run("nodes=2 timeout=500")
    flower.until(lambda: 500 in flower.stored("select ttl from message_ins"))
    flower.until_written("run/releases/1.bin")
    kill(flower.link)
    assert not (tmp_path / "run/summary.json").exists()
    flower.start_link(manual.command("flower-superlink"), manual.connection)
    flower.run("nodes=2")
    flower.until_written("run/summary.json")

    review = fedjax_dp.statement(tmp_path / "run", tmp_path / "review")
    assert review["fit_for_release"] and review["total"]["trust"] == "central"
    assert review["total"]["epsilon"] == pytest.approx(8, abs=0.1)
    assert {name.split()[0]: n for name, n in review["sites"].items()} == {"north": 3, "south": 3}


def ssh_keys(path):
    """What `ssh-keygen -t ecdsa -b 384 -N ""` writes."""
    from cryptography.hazmat.primitives import serialization as s
    from cryptography.hazmat.primitives.asymmetric import ec

    key, public = ec.generate_private_key(ec.SECP384R1()), path.with_suffix(".pub")
    path.write_bytes(key.private_bytes(s.Encoding.PEM, s.PrivateFormat.OpenSSH, s.NoEncryption()))
    public.write_bytes(key.public_key().public_bytes(s.Encoding.OpenSSH, s.PublicFormat.OpenSSH))
    return path, public
