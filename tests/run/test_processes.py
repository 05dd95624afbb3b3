import contextlib
import socket
import subprocess

import numpy as np
from support.runs import python, result_bits, unbroken

import shardwise as sw

WORKER = """
import faulthandler, os, pathlib, sys, traceback, warnings
import jax
# Leave at once, where JAX would wait for the other process.
sys.excepthook = lambda *error: (traceback.print_exception(*error), os._exit(1))
faulthandler.dump_traceback_later(240, exit=True)
rank, port, folder = int(sys.argv[1]), sys.argv[2], pathlib.Path(sys.argv[3])
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    f"127.0.0.1:{port}", 2, rank, cluster_detection_method="deactivate",
    coordinator_bind_address=f"127.0.0.1:{port}",
)
import jax.random as jr, numpy as np, pytest, shardwise as sw
from jax.sharding import NamedSharding, PartitionSpec as P
from support.runs import bits, result_bits, scaled, unbroken, walk

mesh = jax.make_mesh((4,), ("i",))
options = {"key": jr.key(0), "mesh": mesh}
result = sw.run(walk, 300, **options)
assert result_bits(result) == unbroken(300)
assert result.replay(299)["end"] == result.outputs["end"][299]

store = folder / "run"
sw.run(walk, 45, store=store, chunk=10, **options)
with pytest.raises(ValueError, match="another key"):
    sw.run(walk, 45, store=store, key=jr.key(1), mesh=mesh)
if rank == 0:
    (store / "end/c/0").unlink()
with warnings.catch_warnings(action="ignore"):
    assert result_bits(sw.run(walk, 300, store=store, **options)) == unbroken(300)

values = np.arange(8, dtype=np.float32)
sharding = NamedSharding(mesh, P("i"))
spread = jax.make_array_from_callback((8,), sharding, lambda at: values[at])
alone = sw.run(scaled, 8, key=jr.key(0), inputs=values)
assert result_bits(sw.run(scaled, 8, inputs=spread, **options)) == result_bits(alone)
for name, value in ("key", jr.key(rank)), ("inputs", values + rank), ("n", 8 + rank):
    call = options | {"n": 8, "inputs": np.ones(8 + rank * (name == "n")), name: value}
    with pytest.raises(ValueError, match=f"`{name}` must be the same on every process"):
        sw.run(scaled, **call)

sw.save(folder / "state", spread)
loaded = sw.load(folder / "state", like=spread)
assert loaded.sharding == sharding
assert all((s.data == values[s.index]).all() for s in loaded.addressable_shards)
"""


def test_two_processes_share_a_run_a_store_and_a_checkpoint(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with contextlib.ExitStack() as stack:
        workers = []
        for rank in range(2):
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            workers.append(
                stack.enter_context(python(WORKER, rank, port, tmp_path, **options))
            )
            stack.callback(workers[-1].kill)
        logs = [worker.communicate(timeout=300)[0] for worker in workers]
    assert [worker.returncode for worker in workers] == [0, 0], "\n".join(logs)
    assert result_bits(sw.open_run(tmp_path / "run")) == unbroken(300)
    assert sw.load(tmp_path / "state").tolist() == np.arange(8).tolist()
