from fedjax_dp.privacy.vectors import LowRank, squared_norm_bound  # noqa: F401
