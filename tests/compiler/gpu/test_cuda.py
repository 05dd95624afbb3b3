"""The program that JAX lowers for `cuda` holds the launch. No GPU is needed."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
from jax import lax
from support.ensembles import keys_of, mesh_of
from support.launches import TARGET, launches, lowered_for_cuda

import shardwise as sw
from shardwise._compiler import gpu
from shardwise._compiler.kernel import program_maker

X = np.linspace(1, 2, 1000, dtype=np.float32)


def lanes(member, *args, **options):
    return sw.ensemble(member, *args, backend="lanes", **options)


def parameters_of(launch):
    name, text = launch.fields["name"], launch.fields["kernel_data"]
    (listed,) = re.findall(rf"\.visible \.entry {name}\(([^)]*)\)", text)
    return re.findall(r"\.param (\S+)", listed)


def test_a_launch_has_the_members_buffers_in_order_and_row_major():
    def member(key, matrix, scale):
        noise = jr.normal(key)
        return matrix.T * noise * scale, matrix[0] > 0

    args = keys_of(70), np.ones((70, 2, 3), np.float32), np.float32(2)
    (launch,) = launches(lanes(member, (0, 0, None)), *args)

    assert launch.operands == ["70x2xui32", "70x2x3xf32", "f32", "2xui32"]
    assert launch.results == ["70x3x2xf32", "70x3xi1", "2xui32", "0xui8"]
    assert launch.layouts == [[1, 0], [2, 1, 0], [], [0], [2, 1, 0], [1, 0], [0], [0]]
    (queue,) = launch.aliases
    assert "output_tuple_indices = [2], operand_index = 3," in queue
    assert parameters_of(launch) == [".u64"] * 8


def test_the_configuration_holds_the_kernels_text_and_a_thread_for_each_member():
    (launch,) = launches(lanes(jnp.sin), X)
    kernel = gpu.generate(program_maker(jax.make_jaxpr(lax.sin)(X[0]), [True])).members

    assert launch.fields == {
        **{"name": kernel.name, "kernel_type": "ptx", "kernel_data": kernel.ptx},
        **{"grid_x": 32, "grid_y": 1, "grid_z": 1},
        **{"block_x": 32, "block_y": 1, "block_z": 1},
        "shared_mem_bytes": 0,
    }


def test_scratch_does_not_grow_with_the_member_count():
    def scratch(count):
        member = lambda x: jnp.sort(jnp.cos(x * jnp.arange(100)))[x.astype(int)]
        return launches(lanes(member), jax.ShapeDtypeStruct((count,), X.dtype))[-1]

    assert scratch(2**20).results[-1] == scratch(2**30).results[-1] != "0xui8"


def test_equal_and_empty_operands_each_keep_their_parameter():
    member = lambda x, y, none: (x * y + none.sum(), none + x)
    f = lambda x: lanes(member)(x, x, jnp.zeros((len(x), 0)))
    (launch,) = launches(f, X)

    assert launch.operands == ["1000xf32", "1000xf32", "1000x0xf32", "2xui32"]
    assert len(parameters_of(launch)) == len(launch.operands + launch.results) == 8


def test_nothing_but_the_launch_is_left_of_a_loop():
    halve = lambda x: lax.while_loop(lambda x: x > 0.1, lambda x: x / 2, x)
    text = lowered_for_cuda(lanes(halve), X).as_text()

    assert set(re.findall(r"stablehlo\.(\w+) ", text)) == {"constant", "custom_call"}


def test_without_a_gpu_to_call_back_from_xla_raises_for_a_member():
    f = lanes(lambda x: eqx.error_if(x, x > 1, "large"))
    (launch,) = launches(f, X)

    assert launch.results[:2] == ["1000xf32", "1000x2xi32"]
    assert "@__xla_gpu_assert" in lowered_for_cuda(f, X).as_text()


def test_each_device_of_a_mesh_launches_its_own_members():
    (launch,) = launches(lanes(jnp.sin, mesh=mesh_of(4)), X)
    assert launch.operands[0] == launch.results[0] == "250xf32"


def test_gradients_and_sums_over_members_are_kernels_too():
    member = lambda x, a: lax.psum(jnp.sin(a * x), "i") * x
    loss = lambda a: lanes(member, (0, None), axis_name="i")(X, a)[0]

    assert len(launches(jax.grad(loss), 2.0)) > len(launches(loss, 2.0)) >= 3
    assert "stablehlo.sine" not in lowered_for_cuda(jax.grad(loss), 2.0).as_text()


@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_only_lanes_gives_a_gpu_kernels(backend):
    member = lambda key: sw.random.gamma(key, 2.0, (5000,))
    assert not launches(sw.ensemble(member, backend=backend), keys_of(10))


def test_lowering_for_a_gpu_leaves_the_cpu_its_own_kernels():
    f = jax.jit(lanes(jnp.sin))
    assert launches(f, X)
    assert TARGET not in f.lower(X).as_text()
    np.testing.assert_allclose(f(X), np.sin(X), rtol=1e-6)


def test_an_exported_program_holds_its_kernels():
    f = jax.jit(lanes(lambda x: eqx.error_if(jnp.sin(x), x > 1, "large")))
    targets = TARGET, "__xla_gpu_assert"
    allowed = list(map(jax.export.DisabledSafetyCheck.custom_call, targets))
    exported = jax.export.export(f, platforms=["cuda"], disabled_checks=allowed)(X)

    assert launches(exported.call, X) == launches(f, X) != []


@pytest.mark.parametrize(
    ("platforms", "message"),
    [(("cpu", "cuda"), "one platform"), (("rocm",), "NVIDIA"), (("tpu",), "NVIDIA")],
)
def test_lanes_refuses_other_platforms(platforms, message):
    with pytest.raises(ValueError, match=message):
        jax.jit(lanes(jnp.sin)).trace(X).lower(lowering_platforms=platforms)


def test_a_progress_bar_puts_nothing_of_the_cpus_in_the_program():
    member = lambda x: lax.fori_loop(0, 10**6, lambda _, y: jnp.sin(y), x)
    assert len(launches(lanes(member, progress=True), X)) == 1
