"""The old name of `round`, until its last importer has switched."""

from fedjax_dp.engine.round import *  # noqa: F403
