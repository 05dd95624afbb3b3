"""Ctrl-C and bars in a real Jupyter kernel, whose program comes from JAX's cache."""

import subprocess
import sys

import pytest
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager
from support.processes import child_environment

SETUP = """
import jax, numpy as np, shardwise as sw
jax.config.update("jax_compilation_cache_dir", {cache!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
doubling = lambda x: jax.lax.while_loop(lambda y: y < 1000, lambda y: 2 * y, x)
f = jax.jit(sw.ensemble(doubling, progress="doubling"))
f(np.float32([1, 3])).block_until_ready()
"""


@pytest.fixture
def notebook(tmp_path):
    setup, environment = (
        SETUP.format(cache=str(tmp_path / "cache")),
        child_environment(),
    )
    subprocess.run([sys.executable, "-c", setup], env=environment, check=True)
    manager = KernelManager(connection_file=str(tmp_path / "kernel.json"))
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    manager._kernel_spec = KernelSpec(argv=command)
    manager.start_kernel(env=environment | {"IPYTHONDIR": str(tmp_path / "ipython")})
    client = manager.client()
    client.start_channels()

    def cell(code, interrupt=False):
        """The cell's own text, and the name of its error. A bar shows that it runs."""
        texts = []

        def hear(message):
            if message["msg_type"] == "stream":
                if interrupt and not texts:
                    manager.interrupt_kernel()
                texts.append(message["content"]["text"])

        reply = client.execute_interactive(
            code, output_hook=hear, timeout=120, stop_on_error=False
        )
        return "".join(texts), reply["content"].get("ename")

    try:
        client.wait_for_ready(timeout=120)
        assert cell(setup)[1] is None
        yield cell
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_each_cell_shows_its_own_bar_and_can_be_interrupted(notebook):
    assert "cache_hits" in notebook("print(events)")[0]
    for _ in range(2):
        text, error = notebook("stuck = f(np.float32([1, 0]))", interrupt=True)
        assert error == "KeyboardInterrupt"
        assert "doubling:" in text and "100%" not in text and text.endswith("\n")
        text, error = notebook("print(f(np.float32([1, 3])), 'stuck' in globals())")
        assert error is None and "doubling: 100%" in text
        assert "[1024. 1536.] False" in text
