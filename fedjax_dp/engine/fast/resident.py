"""Old names, until their importers have switched."""

from fedjax_dp.engine.executors.resident import ResidentFeatures  # noqa: F401
