"""Installs the project on an existing Cloud TPU VM or pod, and runs a command there, with gcloud.

    python launch/tpu.py --name=my-tpu --zone=us-central2-b --source=git+https://HOST/PATH.git \\
        --results=results/quickstart train --config=quickstart --workdir=runs/quickstart
    python launch/tpu.py --name=my-tpu --zone=us-central2-b --results=results/quickstart follow
    python launch/tpu.py --name=my-tpu --zone=us-central2-b stop

Paths after the command are those on the TPU's hosts. The command goes on if the connection drops
or you press Ctrl-C. `follow` shows its log again, `stop` has it save and end, and the same command
resumes it. On a pod, every host joins one `train`. A run folder holds the secret seed, so keep the
copy in --results private, and share what `fedjax-dp export` makes of it.
"""

import argparse
import json
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

_HOST_SCRIPT = Path(__file__).with_name("tpu_host.sh")
_ON_HOST = ".fedjax_dp_launch.sh"  # ssh and scp start in the home folder.
_WORKDIR_LINK = ".fedjax_dp_launch/workdir"  # A name that scp needs no quotes for.
_ORIGIN = ".copied_from"  # In a local --results folder: the run of which it is a copy.


class RunFolder(NamedTuple):
    last_written: float
    worker: int
    path: str


class Tpu(NamedTuple):
    name: str
    place: list[str]  # gcloud's flags for the zone and the project.
    dry_run: bool

    def gcloud(self, *words: str, capture: bool = False) -> str:
        line = ["gcloud", "compute", "tpus", "tpu-vm", *words, *self.place]
        if self.dry_run:
            print(shlex.join(line))
            return ""
        stdout = subprocess.PIPE if capture else sys.stderr
        return subprocess.run(line, check=True, stdout=stdout, text=True).stdout or ""

    def hosts(self) -> int:
        description = self.gcloud("describe", self.name, "--format=json", capture=True)
        return 1 if self.dry_run else len(json.loads(description).get("networkEndpoints", ()))

    def act(self, *words: str, worker: int | str = "all", capture: bool = False) -> str:
        """Runs an action of tpu_host.sh."""
        command = f"--command={shlex.join(['bash', _ON_HOST, *words])}"
        return self.gcloud("ssh", self.name, f"--worker={worker}", command, capture=capture)


def requirement(source: str) -> str:
    """The `tpu` extra installs the libtpu that matches JAX."""
    if "://" in source:
        return f"fedjax_dp[tpu] @ git+{source.removeprefix('git+')}"
    # Without a slash, the name would be looked up online.
    return f"{source if source.startswith('/') else './' + source.removeprefix('~/')}[tpu]"


def workdir_in(arguments: list[str]) -> str:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--workdir", default="")
    return parser.parse_known_args(arguments)[0].workdir


def find_run(tpu: Tpu, hosts: int) -> RunFolder | None:
    """The one that was written to last. JAX's process 0, which writes, need not be worker 0."""

    def on(worker: int) -> RunFolder | None:
        match = re.search(r"written ([\d.]+) (.*)", tpu.act("written", worker=worker, capture=True))
        return RunFolder(float(match[1]), worker, match[2]) if match else None

    with ThreadPoolExecutor(16) as pool:
        return max(filter(None, pool.map(on, range(hosts))), default=None)


def copy_run(tpu: Tpu, run: RunFolder, results: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        copy, worker = f"{scratch}/run", f"--worker={run.worker}"
        tpu.gcloud("scp", "--recurse", f"{tpu.name}:{_WORKDIR_LINK}", copy, worker)
        if results.startswith("gs://"):
            line = ["gcloud", "storage", "rsync", "--recursive", copy, results]
            subprocess.run(line, check=True, stdout=sys.stderr)
            return
        origin, name = Path(results, _ORIGIN).expanduser(), f"{tpu.name}:{run.path}"
        if origin.exists() and origin.read_text() != name:
            raise ValueError(f"{results} holds {origin.read_text()}. Follow with other --results.")
        # It holds the secret seed. `copytree` gives the results this folder's mode.
        Path(copy).chmod(0o700)
        origin.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        origin.write_text(name)
        shutil.copytree(copy, origin.parent, dirs_exist_ok=True)


def launch(tpu: Tpu, options: argparse.Namespace) -> int:
    hosts = tpu.hosts()
    if not hosts:
        raise ValueError(f"{tpu.name} has no hosts. Wait until it is ready, or start it.")
    on_pod = hosts > 1 or options.pod
    if on_pod and options.command == "sweep":
        raise ValueError("A sweep runs on single-host TPU VMs, and this is a pod.")
    tpu.gcloud("scp", str(_HOST_SCRIPT), f"{tpu.name}:{_ON_HOST}", "--worker=all")
    if options.command in ("train", "sweep"):
        engine = ["--config.engine.backend=tpu"]
        if on_pod:
            engine.append("--config.engine.coordinator=auto")
        tpu.act("install", options.python, requirement(options.source))
        workdir = workdir_in(options.arguments)
        tpu.act("start", uuid.uuid4().hex, workdir, options.command, *engine, *options.arguments)
    status = 0
    try:
        tpu.act("stop" if options.command == "stop" else "follow")
    except subprocess.CalledProcessError as error:  # What it has saved is still worth copying.
        status = error.returncode
    run = find_run(tpu, hosts)
    if options.command != "stop" and not status:
        print(tpu.act("output", worker=run.worker if run else 0, capture=True), end="")
    if run:
        print(f"The run folder is {run.path} on worker {run.worker}.", file=sys.stderr)
        if options.results:
            copy_run(tpu, run, options.results)
            print(f"Copied it to {options.results}.", file=sys.stderr)
    elif options.results and not tpu.dry_run:
        print("No host has a run folder to copy.", file=sys.stderr)
    return status


def check(options: argparse.Namespace) -> None:
    if options.command in ("follow", "stop") and options.arguments:
        raise ValueError(f"Put {shlex.join(options.arguments)} before {options.command}.")
    if options.command in ("train", "sweep") and not options.source:
        raise ValueError(f"{options.command} needs --source.")
    if "://" in workdir_in(options.arguments):
        raise ValueError("--workdir is a folder on the TPU's hosts. Give a bucket as --results.")
    if "://" in options.results and not options.results.startswith("gs://"):
        raise ValueError("--results takes a local folder, or gs://BUCKET/PATH.")
    if options.results and "://" not in options.results:
        folder = Path(options.results).expanduser()
        if folder.exists() and any(folder.iterdir()) and not (folder / _ORIGIN).exists():
            raise ValueError(f"{folder} holds other files. Give a new folder as --results.")
    if not options.dry_run and not shutil.which("gcloud"):
        raise ValueError("gcloud is not installed. Install the Google Cloud CLI, and log in.")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--name", required=True)
    parser.add_argument("--zone", required=True)
    parser.add_argument("--project")
    parser.add_argument("--source", help="a git URL, with any @COMMIT, or a checkout on the hosts")
    parser.add_argument("--python", default="3.11", help="uv downloads it if the hosts lack it")
    parser.add_argument("--results", default="", help="copy the run to this folder or gs:// URL")
    parser.add_argument("--pod", action="store_true", help="for --dry_run, which cannot find out")
    parser.add_argument("--dry_run", action="store_true", help="print the gcloud commands")
    parser.add_argument("command", choices=("train", "sweep", "follow", "stop"))
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="as for fedjax-dp")
    options = parser.parse_args()
    place = [f"--zone={options.zone}"]
    if options.project:
        place.append(f"--project={options.project}")
    try:
        check(options)
        return launch(Tpu(options.name, place, options.dry_run), options)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    except subprocess.CalledProcessError as error:  # gcloud has said why.
        return error.returncode
    except KeyboardInterrupt:
        again = shlex.join(["python", sys.argv[0], f"--name={options.name}", *place])
        print(
            f"\nWhatever has started goes on. Use:\n{again} follow\n{again} stop", file=sys.stderr
        )
        return 130


if __name__ == "__main__":
    sys.exit(main())
