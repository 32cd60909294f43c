#!/usr/bin/env bash
# The part of tpu.py that runs on each of a TPU's hosts, as `bash tpu_host.sh ACTION ARGUMENTS`.
# gcloud repeats a command whose connection drops, so every action may run twice.
set -euo pipefail
state=$HOME/.fedjax_dp_launch
mkdir -p "$state"

is_running() { ! flock --shared --nonblock "$state/lock" true; }

refuse_if_running() {
  if is_running; then
    echo "A command is running on this TPU. Use tpu.py's follow or stop." >&2
    exit 2
  fi
}

# install PYTHON REQUIREMENT. The image's own Python is too old, so uv brings one.
install() {
  refuse_if_running
  uv=$state/uv/bin/uv
  [[ -x $uv ]] || python3 -m pip install --quiet --upgrade --target "$state/uv" uv
  "$uv" venv --quiet --no-project --allow-existing --python "$1" "$state/venv"
  # Another commit usually has the same version number.
  "$uv" pip install --quiet --python "$state/venv" --reinstall-package fedjax_dp "$2"
}

# start LAUNCH_ID WORKDIR ARGUMENTS. The command holds the lock, in a session of its own.
start() {
  [[ $(cat "$state/id" 2>/dev/null) == "$1" ]] && return
  refuse_if_running
  exec 9>"$state/lock"
  flock 9
  rm -f "$state"/{status,pid,workdir}
  local workdir=$2
  [[ $workdir == /* ]] || workdir=$HOME/${workdir#\~/}
  [[ -z $2 ]] || ln -s "$workdir" "$state/workdir"
  setsid nohup bash "$0" supervise "${@:3}" </dev/null >"$state/out" 2>"$state/log" &
  echo "$1" >"$state/id"
  until [[ -s $state/pid ]] || ! kill -0 $! 2>/dev/null; do sleep 0.1; done
}

supervise() {
  "$state/venv/bin/fedjax-dp" "$@" &
  echo $! >"$state/pid"
  local status=0
  wait $! || status=$?
  echo "$status" >"$state/status"
}

# Prints the log until the command ends, and exits with its status.
follow() {
  [[ -f $state/log ]] || { echo "Nothing has been started on this TPU." >&2 && exit 2; }
  flock --shared "$state/lock" true &
  tail --lines=+1 --follow --sleep-interval=0.2 --pid=$! "$state/log" >&2
  [[ -s $state/status ]] || { echo "The command was cut off, as by a restart." >&2 && exit 1; }
  local status
  status=$(<"$state/status")
  exit $((status == 255 ? 1 : status)) # gcloud takes 255 for a dropped connection.
}

# On SIGTERM the command saves its last round and ends.
stop() {
  is_running || return 0
  kill "$(<"$state/pid")" || true
  flock --shared --wait 90 "$state/lock" true || kill -KILL "$(<"$state/pid")"
  flock --shared "$state/lock" true
}

output() { cat "$state/out"; }

# When the run folder was last written to, and its path. Nothing, if this host has none.
written() {
  [[ -d $state/workdir ]] || return 0
  newest=$(find "$state/workdir/" -type f -printf '%T@\n' | sort | tail -1)
  echo "written ${newest:-0} $(readlink "$state/workdir")"
}

"$@"
exit # Here, and not at the end of a file that the next launch may have replaced.
