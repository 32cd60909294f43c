"""The methods, samplers and aggregators that a config can name. A new one takes a line here.

Each is given as "MODULE:NAME", so that listing the names for `--help` imports no JAX.
"""

METHODS = {  # algorithm
    "fedopt": "fedjax_dp.methods.fedopt:FEDOPT",
    "closed_form": "fedjax_dp.methods.whitened.closed_form:CLOSED_FORM",
    "whitened": "fedjax_dp.methods.whitened.descent:WHITENED",
    "mime_lite": "fedjax_dp.methods.mime_lite:MIME_LITE",
    "scaffold": "fedjax_dp.methods.scaffold:SCAFFOLD",
}
SAMPLERS = {  # privacy.sampling
    "poisson": "fedjax_dp.privacy.samplers:Poisson",
    "full": "fedjax_dp.privacy.samplers:Everyone",
    "fixed": "fedjax_dp.privacy.samplers:FixedSize",
    "fixed_as_poisson": "fedjax_dp.privacy.samplers:FixedAsPoisson",
    "min_separation": "fedjax_dp.privacy.samplers:InTurns",
}
AGGREGATORS = {  # privacy.noise
    "independent": "fedjax_dp.privacy.aggregators:Gaussian",
    "blt": "fedjax_dp.privacy.blt:BufferedToeplitz",
}
WITHOUT_A_TRUSTED_SERVER = {  # privacy.trust. Under `central`, the aggregator is one of the above.
    "silo": "fedjax_dp.privacy.trust:SiloGaussian",
    "distributed": "fedjax_dp.privacy.skellam:Skellam",
    "local": "fedjax_dp.privacy.trust:LocalGaussian",
}
