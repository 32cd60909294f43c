"""Old names, until their importers have switched."""

from fedjax_dp.engine.executors.vmapped import _read  # noqa: F401
