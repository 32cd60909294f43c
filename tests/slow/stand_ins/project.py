"""What the stand-in TPU installs as `fedjax-dp`: a small package that hands over to this checkout.

Its hosts become processes on a CPU, in the reverse of the workers' order.
"""

import json
import os
import sys
from pathlib import Path

COMMIT = "first"


def main():
    assert sys.version_info >= (3, 11)
    assert "--config.engine.backend=tpu" in sys.argv
    with Path("started").open("a") as file:
        print(COMMIT, file=file)
    words, real = [*sys.argv[1:], "--config.engine.backend=cpu"], json.loads(os.environ["REAL"])
    if "--config.engine.coordinator=auto" in words:
        words += [f"--config.engine.coordinator={real['coordinator']}"]
        words += ["--config.engine.num_processes=2", "--config.engine.num_devices=0"]
        words += [f"--config.engine.process_id={1 - int(Path.home().name)}"]
    environment = real["environment"] | {"HOME": str(Path.home())}
    os.execve(real["python"], [real["python"], "-m", "fedjax_dp", *words], environment)
