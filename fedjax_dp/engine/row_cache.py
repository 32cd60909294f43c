"""Old names, until their importers have switched."""

from fedjax_dp.engine.feeding import RowCache  # noqa: F401
