"""Old names, until their importers have switched."""

from fedjax_dp.engine.executors.vmapped import VmappedUsers  # noqa: F401
