import os

# Tests share the GPU with their subprocesses.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest
from hypothesis import settings

from transom.pallas_kernels import dispatch

jax.config.update("jax_numpy_rank_promotion", "raise")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (obstacle := dispatch.device_obstacle(dispatch.default_device())):
        pytest.skip(obstacle)
    if item.get_closest_marker("hub") and os.environ.get("HF_HUB_OFFLINE"):
        pytest.skip("HF_HUB_OFFLINE is set")
