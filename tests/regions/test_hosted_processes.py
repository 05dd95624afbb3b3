"""Kernels' callbacks under real signals, and from JAX's persistent cache."""

import subprocess
import sys

CHILD = """
import os, signal, sys, time
import jax, numpy as np
import shardwise as sw

jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
heard = []

def ensemble(note):
    def member(x):
        step = lambda x: (jax.debug.callback(note, x), x - 1)[1]
        return jax.lax.while_loop(lambda x: x != 0, step, x)
    return sw.ensemble(member)

# The programs are the same, so each but the first may come from the cache.
for name in "ab":
    ensemble(lambda x, name=name: heard.append(f"{name}{x}"))(np.int32([0, 2]))
    jax.clear_caches()
assert heard == ["a2", "a1", "b2", "b1"], heard

def press(x):
    heard.append(x)
    if len(heard) == 100:
        os.kill(os.getpid(), signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
flood = ensemble(press)
try:
    flood(np.int32([-1, -1]))
except KeyboardInterrupt:
    heard.clear()
    assert flood(np.int32([0, 1])).tolist() == [0, 0]
    print("went on")
"""


def test_a_cached_program_calls_its_own_callback_and_ctrl_c_ends_a_flood(tmp_path):
    command = [sys.executable, "-c", CHILD, str(tmp_path)]
    child = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (child.returncode, child.stdout) == (0, "went on\n"), child.stderr
