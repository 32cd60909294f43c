from fedjax_dp.privacy.trust import OneSilo, SiloGaussian  # noqa: F401
