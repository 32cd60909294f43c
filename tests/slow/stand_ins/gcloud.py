"""A gcloud for one TPU, whose hosts are the folders $STAND_IN/hosts/N. It really runs commands.

It follows Google Cloud SDK 528: a flag that is not listed here is an error, a host gets none of the
caller's environment and no terminal, and a command runs again if its connection drops.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(os.environ["STAND_IN"])
HOSTS = sorted((ROOT / "hosts").iterdir())


def chosen(worker):
    return HOSTS if worker == "all" else [HOSTS[int(worker)]]


def ssh(home, command):
    environment = json.loads((ROOT / "environment.json").read_text()) | {"HOME": str(home)}
    line = ["/bin/bash", "-c", command]
    for _ in range(2 if " start " in command else 1):  # As if that connection dropped at its end.
        # Like sshd, this waits until all that inherited the output have closed it.
        session = subprocess.Popen(
            line, cwd=home, env=environment, stdout=subprocess.PIPE, start_new_session=True
        )
        sys.stdout.buffer.write(session.communicate()[0])
    return session.returncode


def scp(source, target, worker, recurse):
    if source.startswith("t:"):
        assert recurse and worker != "all", "Only one worker can be copied from."
        shutil.copytree(HOSTS[int(worker)] / source.removeprefix("t:"), target)
    for home in chosen(worker) if target.startswith("t:") else ():
        shutil.copy(source, home / target.removeprefix("t:"))


def main(words):
    if words[:3] == ["storage", "rsync", "--recursive"]:
        source, url = words[3:]
        shutil.copytree(source, ROOT / "buckets" / url.removeprefix("gs://"), dirs_exist_ok=True)
        return 0
    assert words[:3] == ["compute", "tpus", "tpu-vm"], words
    parser = argparse.ArgumentParser(allow_abbrev=False)
    commands = parser.add_subparsers(dest="verb", required=True)
    verbs = {name: commands.add_parser(name) for name in ("describe", "ssh", "scp")}
    for name, verb in verbs.items():
        verb.add_argument("--zone", choices=["z"], required=True)
        verb.add_argument("--project")
        verb.add_argument("source") if name == "scp" else verb.add_argument("name", choices=["t"])
    verbs["describe"].add_argument("--format", choices=["json"], required=True)
    verbs["ssh"].add_argument("--command", required=True)
    verbs["scp"].add_argument("target")
    verbs["scp"].add_argument("--recurse", action="store_true")
    for name in ("ssh", "scp"):
        verbs[name].add_argument("--worker", default="0")
    options = parser.parse_args(words[3:])
    if options.verb == "describe":
        return print(json.dumps({"networkEndpoints": [{"port": 8470} for _ in HOSTS]}))
    if options.verb == "scp":
        return scp(options.source, options.target, options.worker, options.recurse)
    with ThreadPoolExecutor(len(HOSTS)) as pool:
        statuses = list(pool.map(lambda home: ssh(home, options.command), chosen(options.worker)))
    return next(filter(None, statuses), 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
