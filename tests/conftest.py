import gc
import os
import signal

import ml_dtypes  # noqa: F401 (teaches NumPy "bfloat16" and the 8-bit floats)
import oracles
import pytest
from hypothesis import settings

# JAX reads this when it starts, and the tests that compare with it need up to 12 devices.
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=12"
os.environ["JAX_PLATFORMS"] = "cpu"

# Numba's compiler and torch make millions of objects, which Python would walk again and again.
gc.set_threshold(50_000, 20, 100)

# A shell's background job ignores Ctrl-C, and the tests that press it would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest_plugins = ["pytester"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--require-oracles",
        action="store_true",
        help="fail, instead of skipping, the tests that need JAX, PyTorch or another extra",
    )
    parser.addoption(
        "--the-rest", action="store_true", help="leave out the tests that the last run passed"
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("--the-rest"):
        passed = set(config.cache.get("meshsim/passed", []))
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in passed])
        items[:] = [item for item in items if item.nodeid not in passed]


def pytest_terminal_summary(terminalreporter, config):
    if hasattr(config, "cache") and not config.getoption("--the-rest"):
        passed = terminalreporter.stats.get("passed", [])
        config.cache.set("meshsim/passed", [report.nodeid for report in passed])


def pytest_configure(config):
    oracles.required = config.getoption("--require-oracles")


@pytest.fixture(scope="session")
def jax():
    return oracles.oracle("jax")


@pytest.fixture(scope="session")
def torch():
    return oracles.oracle("torch")
