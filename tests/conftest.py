import gc
import os

import jax
import pytest

# Verify the IR after each pass, check each memory access, and spare the user's cache.
os.environ.setdefault("SHARDWISE_CHECKS", "1")
os.environ.setdefault("SHARDWISE_CACHE_DIR", "")

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)

# Tracing makes many objects and few cycles, so collecting them often only costs time.
gc.set_threshold(100_000)


@pytest.fixture(autouse=True, scope="module")
def _spare_the_collector():
    """JAX's caches grow to millions of objects, which a full collection would visit."""
    gc.collect()
    gc.freeze()


def pytest_report_header():
    return f"jax {jax.__version__}, SHARDWISE_CHECKS={os.environ['SHARDWISE_CHECKS']}"
