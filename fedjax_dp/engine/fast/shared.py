"""Old names, until their importers have switched."""

from fedjax_dp.engine.executors.shared import SharedBatches  # noqa: F401
