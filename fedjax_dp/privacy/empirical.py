from fedjax_dp.privacy.accounting import epsilon_lower_bound  # noqa: F401
