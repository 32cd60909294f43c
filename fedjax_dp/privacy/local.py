from fedjax_dp.privacy.trust import LocalGaussian  # noqa: F401
