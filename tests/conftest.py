import atexit
import gc
import importlib.metadata
import importlib.util
import os
import random
import secrets
import shutil
import signal
import tempfile

# Most of the tests' time would go to optimising tiny programs. OPTIMIZE=1 compiles them as users'
# programs are. XLA aborts on a flag that it does not know, so the newer one goes by version.
QUICK = "--xla_backend_optimization_level=0"
if importlib.metadata.version("jaxlib").startswith("0.10."):
    QUICK += " --xla_cpu_use_fusion_emitters=false"
os.environ["TEST_XLA_FLAGS"] = QUICK = "" if os.environ.get("OPTIMIZE") else QUICK
# Before JAX loads: four virtual devices, of which most tests use one.
os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count=4 {QUICK}"
os.environ["TQDM_DISABLE"] = "1"
if importlib.util.find_spec("jax_cuda12_plugin") and not shutil.which("nvidia-smi"):
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # Or the plugin prints a traceback at each start.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share any GPU.
# Workers share compiled programs. Set TEST_COMPILATION_CACHE to keep them from run to run.
if "TEST_COMPILATION_CACHE" not in os.environ:
    os.environ["TEST_COMPILATION_CACHE"] = tempfile.mkdtemp(prefix="fedjax_dp_tests")
    atexit.register(shutil.rmtree, os.environ["TEST_COMPILATION_CACHE"], ignore_errors=True)
os.environ["JAX_COMPILATION_CACHE_DIR"] = os.environ["TEST_COMPILATION_CACHE"]
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.05"
gc.set_threshold(50_000)  # As the command line does.
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job would ignore Ctrl-C.

from fedjax_dp.engine import hardware

hardware.loop_on_the_gpu()  # As a run does, before JAX starts.

import jax
import pytest
import safetensors.numpy

import helpers
from fedjax_dp import InputError
from oracles import resnet


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """On an accelerator, skips a test that asks for more devices than there are."""
    try:
        return (yield)
    except InputError as error:
        if "but there are only" in str(error) and jax.default_backend() != "cpu":
            pytest.skip(str(error))
        raise


@pytest.fixture
def cpu_only():
    """A `skipif` would start JAX as `helpers` is imported, and a fork would then hang."""
    if jax.default_backend() != "cpu":
        pytest.skip("needs a CPU")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDJAX_DP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def repeatable_secrets(request, monkeypatch):
    """Each secret is still a new one, but a test gets the same ones every time."""
    monkeypatch.setattr(secrets, "randbits", random.Random(request.node.name).getrandbits)


@pytest.fixture(scope="session")
def resnet_file(tmp_path_factory):
    """Random weights in the layout of timm's checkpoint."""
    path = tmp_path_factory.mktemp("weights") / "model.safetensors"
    safetensors.numpy.save_file(resnet.random_checkpoint(), path)
    return path


@pytest.fixture
def head_config(tmp_path):
    """A private run of a few milliseconds per round, on synthetic features."""
    return {
        "data.path": helpers.save_npz(tmp_path / "features.npz", helpers.feature_arrays()),
        "model.backbone": "none",
        "seed": 0,
        "rounds": 6,
        "cohort_size": 20,
        "server.learning_rate": 0.1,
        "engine.num_devices": 1,
    }
