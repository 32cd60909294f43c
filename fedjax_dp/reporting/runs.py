"""Moved to `storage.runs`."""

from fedjax_dp.storage.runs import INDEX, SavedRun, find_runs, load_run, read_index, write_index

__all__ = ["INDEX", "SavedRun", "find_runs", "load_run", "read_index", "write_index"]
