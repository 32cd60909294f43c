"""Submits `fedjax-dp sweep` as a Slurm array. It needs `pip install -e '.[slurm]'`.

    python launch/slurm.py --tasks=8 --gpus_each=1 sweep --config=paper_cifar100 --workdir=runs/all

Every task runs the same command and takes the members that no other holds. Before its time runs
out, or when it is preempted, a task saves and is requeued. The sweep folder and $FEDJAX_DP_CACHE
must be on a shared file system with working `flock`. Without a seed, the first task draws the
sweep's secret, and the others read it from the folder.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import time

import submitit

_SECONDS_TO_SAVE = 120  # Slurm's warning comes this long before the time runs out.


class Task:
    """The sweep is a child process, so that submitit's signal handlers and its own stay apart."""

    def __init__(self, command: list[str]) -> None:
        self._command = command
        self._process: subprocess.Popen[bytes] | None = None

    def __call__(self) -> None:
        # Some clusters send their warning to child processes too, and it would end the sweep.
        handler = signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        self._process = subprocess.Popen(self._command)
        signal.signal(signal.SIGUSR2, handler)
        # Polled, since `checkpoint` interrupts this to wait for the same process.
        while self._process.poll() is None:
            time.sleep(0.2)
        if self._process.returncode < 0:  # A preemption's SIGTERM comes ahead of its warning.
            time.sleep(_SECONDS_TO_SAVE)
        if self._process.returncode:
            raise subprocess.CalledProcessError(self._process.returncode, self._command)

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        if self._process:
            self._process.terminate()
            try:
                self._process.wait(_SECONDS_TO_SAVE / 2)
            except subprocess.TimeoutExpired:  # It then resumes from its periodic checkpoint.
                self._process.kill()
        return submitit.helpers.DelayedSubmission(Task(self._command))


def submit(argv: list[str] | None = None) -> list[submitit.Job[None]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--tasks", type=int, required=True, help="the size of the array")
    parser.add_argument("--minutes", type=int, default=240, help="a task's time limit")
    parser.add_argument("--requeues", type=int, default=20, help="after running out of time")
    parser.add_argument("--gpus_each", type=int, default=0)
    parser.add_argument("--cpus_each", type=int, default=8)
    parser.add_argument("--memory_gb", type=int, default=32)
    parser.add_argument("--partition")
    parser.add_argument("--account")
    parser.add_argument("--logs", default="runs/slurm_logs")
    parser.add_argument("--local", action="store_true", help="run the tasks here, without Slurm")
    parser.add_argument("--dry_run", action="store_true", help="print the request and the command")
    parser.add_argument("command", choices=("sweep",))
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="as for fedjax-dp")
    options = parser.parse_args(argv)
    if options.tasks < 1 or options.minutes * 60 <= _SECONDS_TO_SAVE:
        parser.error("--tasks must be at least 1, and --minutes at least 3")
    if "://" in options.logs:
        parser.error(f"--logs={options.logs} is a URL. Give a folder on the shared file system.")
    command = [sys.executable, "-m", "fedjax_dp", "sweep", "--no_wait"]
    if options.gpus_each > 0:
        # A JAX without its CUDA plugin would otherwise spend the GPU's hours on the CPU.
        command.append("--config.engine.backend=gpu")
    command += options.arguments
    # A mistake is better found here than after the wait in the queue.
    on_cpu = os.environ | {"JAX_PLATFORMS": "cpu"}
    if status := subprocess.call([*command, "--dry_run"], env=on_cpu):
        sys.exit(status)
    wanted = {
        "name": "fedjax-dp",
        "timeout_min": options.minutes,
        "cpus_per_task": options.cpus_each,
        "gpus_per_node": options.gpus_each,
        "mem_gb": options.memory_gb,
        "slurm_partition": options.partition,
        "slurm_account": options.account,
        "slurm_array_parallelism": options.tasks,
        "slurm_signal_delay_s": _SECONDS_TO_SAVE,
        "slurm_additional_parameters": {"requeue": True},
    }
    if options.cpus_each > 0:  # From Slurm 22.05 to 23.11, srun does not inherit this from sbatch.
        wanted["slurm_srun_args"] = [f"--cpus-per-task={options.cpus_each}"]
    request = {name: value for name, value in wanted.items() if value}
    if options.dry_run:
        print(f"{options.tasks} tasks with {request}, each running:\n{shlex.join(command)}")
        return []
    try:
        executor = submitit.AutoExecutor(
            options.logs,
            cluster="local" if options.local else "slurm",
            slurm_max_num_timeout=options.requeues,
            local_max_num_timeout=options.requeues,
        )
    except RuntimeError as error:
        parser.error(f"{error} Submit from a Slurm login node, or pass --local.")
    executor.update_parameters(**request)
    return executor.submit_array([Task(command) for _ in range(options.tasks)])


if __name__ == "__main__":
    for job in submit():
        print(f"{job.job_id}: {job.paths.stderr}")
