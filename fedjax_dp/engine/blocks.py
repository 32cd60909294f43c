"""Old names, until their importers have switched."""

from fedjax_dp.engine.packing import Block, gather  # noqa: F401
