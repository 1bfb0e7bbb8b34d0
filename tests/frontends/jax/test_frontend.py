"""JAX arrays and transforms."""

import numpy as np
import pytest
import torch
from support.arrays import (
    assert_keeps_the_tails,
    assert_same_bits,
    every_unary,
    every_variant,
    sample,
)
from support.citizens import own
from support.tools import need_module, run_python

import nonlin

jax = need_module("jax")
jnp = jax.numpy

PAIRS = {
    "masked": (lambda x: nonlin.leaky_relu(x, 0.2), lambda x: jnp.where(x > 0, x, 0.2 * x)),
    "smooth": (nonlin.gelu, lambda x: jax.nn.gelu(x, approximate=False)),
    "gated": (lambda x: nonlin.swiglu(x, x[..., :1]), lambda x: jax.nn.silu(x) * x[..., :1]),
    "packed": (nonlin.glu, jax.nn.glu),
    "learned": (
        lambda x: own(x, x.mean()),
        lambda x: x.mean() * jnp.tanh(x) * jnp.where(x > 0, x, 0.5),
    ),
}


def total(f):
    return lambda x: (f(x) ** 2).sum()


def summed(f):
    return lambda x: f(x).sum()


def scanned(f):
    return lambda x: jax.lax.scan(lambda carry, row: (carry + f(row * carry).sum(), carry), 1.0, x)[
        0
    ]


TRANSFORMS = {
    "grad": lambda f: jax.grad(total(f)),
    "third": lambda f: jax.grad(summed(jax.grad(summed(jax.grad(summed(f)))))),
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (jnp.cos(x),))[1],
    "vmap": lambda f: jax.vmap(f, 1, 1),
    "grad_vmap": lambda f: jax.grad(total(jax.vmap(f))),
    "hessian": lambda f: jax.hessian(total(f)),
    "jacrev_jacfwd": lambda f: jax.jacrev(jax.jacfwd(f)),
    "scan": lambda f: jax.grad(scanned(f)),
    "checkpoint": lambda f: jax.grad(total(jax.checkpoint(f))),
}


@pytest.fixture
def without_kernels(monkeypatch):
    """The path of a GPU, or of a jaxlib that we do not know."""
    monkeypatch.setattr("nonlin.frontends.jax.jax_private.has_known_ffi", lambda: False)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=list(TRANSFORMS))
def test_transform(transform):
    def of(side):
        return jax.jit(
            transform(lambda x: jnp.concatenate([p[side](x) for p in PAIRS.values()], -1))
        )

    with jax.enable_x64():
        x = jnp.asarray(sample((2, 4), "float64") / 4)
        np.testing.assert_allclose(of(0)(x), of(1)(x), rtol=1e-10, atol=1e-12)


def test_the_kernel_is_called_directly():
    text = jax.jit(jax.value_and_grad(total(nonlin.mish))).lower(jnp.ones(99)).compile().as_text()
    assert text.count('custom_call_target="nonlin_mish') == 2
    assert "callback" not in text and " copy(" not in text


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1,), (300, 701)])
def test_sizes(shape):
    x = sample(shape)
    with jax.disable_jit():
        assert_same_bits(nonlin.silu(jnp.asarray(x)), nonlin.silu(x))


def test_dtypes_follow_jax():
    half = jnp.ones(3, jnp.bfloat16)
    assert nonlin.tanh(jnp.arange(3)).dtype == jnp.exp(jnp.arange(3)).dtype
    assert (
        nonlin.swiglu(half, jnp.asarray(2.0)).dtype == nonlin.swiglu(half, 2.0).dtype == half.dtype
    )
    assert nonlin.swiglu(half, jnp.ones(3, jnp.float16)).dtype == jnp.float32
    codes = np.arange(256).astype(np.int8)
    assert_same_bits(
        nonlin.elu.quantized(jnp.asarray(codes), 0.1, 0), nonlin.elu.quantized(codes, 0.1, 0)
    )


def test_mistakes():
    x = jnp.ones(3)
    for call, message in [
        (lambda: nonlin.relu(x, True), "immutable"),
        (lambda: nonlin.relu(x, out=x), "immutable"),
        (lambda: nonlin.relu(x * 1j), "complex"),
        (lambda: nonlin.swiglu(x, torch.ones(3)), "both jax and torch"),
        (lambda: nonlin.activation(lambda x: jnp.exp(x))(x), "nonlin.ops"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    with pytest.raises(NotImplementedError, match="not linear"):
        jax.linear_transpose(nonlin.relu, x)(x)


@every_variant
def test_the_fallback_agrees_with_the_kernel(variant, without_kernels):
    arrays = [sample(64, seed=seed, specials=not seed) for seed in range(2 - variant.is_halved)]
    arrays = arrays[: variant.arity]

    def both(*arrays):
        y, pull_back = jax.vjp(variant, *arrays)
        return y, pull_back(jnp.ones_like(y))[0]

    lowered = jax.jit(both).lower(*arrays)
    assert "custom_call @nonlin" not in lowered.as_text()
    gradient = variant.backward(1, *arrays)
    expected = variant(*arrays), gradient[0] if len(arrays) > 1 else gradient
    for result, wanted in zip(lowered.compile()(*arrays), expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-5, atol=2e-6)


def test_cheap_functions_are_left_for_xla_to_fuse():
    def step(x, cut):
        return nonlin.softshrink(0.9 * x + 1, cut)

    text = jax.jit(step).lower(jnp.ones((64, 64)), 0.5).compile().as_text()
    assert "custom-call" not in text and text.count(" fusion(") == 1


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_fused_division_and_products_keep_the_kernels_bits(dtype):
    own = nonlin.activation(lambda x: x * x / 7.3 + x * 0.1 - x / -3 + x / 0.3)
    x = sample(1 << 18, dtype, specials=True)
    for function in (nonlin.hardsigmoid, nonlin.hardswish, nonlin.leaky_relu, own):
        with jax.enable_x64(dtype == "float64"):
            assert_same_bits(jax.jit(function)(x), function(x))


def test_a_written_fma_is_kept_under_jit():
    residue = nonlin.activation(lambda x: nonlin.ops.fma(x, x, -(x * x)))
    assert_same_bits(jax.jit(residue)(sample(99)), residue(sample(99)))


@pytest.mark.parametrize("has_kernels", [True, False])
def test_a_new_number_compiles_nothing_in_eager_mode(has_kernels, request, caplog):
    if not has_kernels:
        request.getfixturevalue("without_kernels")
    x = jnp.asarray(sample(50))

    def step(slope):
        y, pull_back = jax.vjp(lambda x: nonlin.leaky_relu(x, slope), x)
        np.testing.assert_array_equal(y, nonlin.leaky_relu(sample(50), slope))
        np.testing.assert_array_equal(pull_back(x)[0], y)

    jax.clear_caches()
    step(0.5)
    with jax.log_compiles():
        for index in range(1, 20):
            step(index / 300)
        assert "Compiling" not in caplog.text
        nonlin.leaky_relu(x[:7], 0.5)
        assert "Compiling" in caplog.text


def test_an_unknown_ffi_warns_once_and_is_listed():
    printed = run_python("""
        import warnings, jax, nonlin
        from nonlin.backends.cpu import xla
        from nonlin.tools.cli import main
        xla.KNOWN_VERSIONS = ()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for f in (nonlin.sigmoid, jax.jit(nonlin.sigmoid), nonlin.tanh):
                assert f(jax.numpy.float32(100)) == 1
        assert ["FFI version" in str(each.message) for each in caught] == [True]
        main(["info"])
    """)
    assert "JAX lacks an FFI version that nonlin knows" in printed


def test_without_its_private_name_a_sharded_array_falls_back():
    run_python(
        """
        import warnings, jax, numpy as np, nonlin
        from jax._src import dispatch
        kept = vars(dispatch).pop("prim_requires_devices_during_lowering")
        with warnings.catch_warnings(record=True) as caught:
            import nonlin.frontends.jax
        dispatch.prim_requires_devices_during_lowering = kept
        assert len(caught) == 1
        values = np.linspace(-3, 3, 8, dtype="f4")
        x = jax.device_put(values, jax.NamedSharding(jax.make_mesh((2,), "a"), jax.P("a")))
        assert np.allclose(jax.jit(nonlin.gelu)(x), nonlin.gelu(values), rtol=1e-5)
        assert "@nonlin" in jax.jit(nonlin.gelu).lower(values).as_text()
        """,
        env={"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"},
    )


@every_unary
def test_the_fallback_keeps_the_tails(variant, without_kernels):
    assert_keeps_the_tails(
        variant, lambda x: (variant(jnp.asarray(x)), variant.backward(1, jnp.asarray(x)))
    )


def test_an_export_holds_no_address():
    exported = jax.export.export(jax.jit(nonlin.sigmoid))(jnp.zeros(2))
    assert "custom_call @nonlin" not in exported.mlir_module()
    assert exported.call(jnp.zeros(2)).tolist() == [0.5, 0.5]


STEP = """
        import pickle, jax, numpy as np
        from jax.experimental import serialize_executable
        values = np.linspace(-3, 3, 8, dtype="f4")
        def step(x):
            import nonlin
            return jax.value_and_grad(lambda x: (nonlin.elu(x, 0.3) * nonlin.gelu(x)).sum())(x)[1]
"""


def test_the_persistent_cache_hits_in_another_process(tmp_path):
    code = f"""{STEP}
        import os, nonlin
        if os.environ["PYTHONHASHSEED"] == "2":  # what ran before must not change a kernel's name
            nonlin.mish.backward(values, values), nonlin.gelu(values, "tanh")
        events = []
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        print(jax.jit(step)(values).tolist())
        print([each.rpartition("/")[2] for each in events if each.endswith(("hits", "misses"))])
    """
    env = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_PLATFORMS": "cpu",
    }
    first, second = (
        run_python(code, env={**env, "PYTHONHASHSEED": seed}).splitlines() for seed in "12"
    )
    assert first[1] == "['cache_misses']"
    assert second == [first[0], "['cache_hits']"]


def test_a_serialized_executable_runs_only_where_its_kernels_are_known(tmp_path):
    options = {"cwd": tmp_path, "env": {"JAX_PLATFORMS": "cpu"}}
    expected = run_python(
        f"""{STEP}
        compiled = jax.jit(step).lower(values).compile()
        with open("step", "wb") as file:
            pickle.dump(serialize_executable.serialize(compiled), file)
        print(compiled(values).tolist())
        """,
        **options,
    )
    printed = run_python(
        f"""{STEP}
        def load_and_run():
            try:
                with open("step", "rb") as file:
                    loaded = serialize_executable.deserialize_and_load(*pickle.load(file))
                print(loaded(values).tolist())
            except jax.errors.JaxRuntimeError as error:
                print(repr(str(error)))
        load_and_run()
        import nonlin
        jax.jit(nonlin.tanh)(values), jax.jit(step)(values.astype("f2"))
        load_and_run()
        jax.jit(step).lower(values)
        load_and_run()
        """,
        **options,
    )
    without_nonlin, with_other_kernels, lowered = printed.splitlines()
    for error in (without_nonlin, with_other_kernels):
        assert "No FFI handler registered for nonlin_" in error
    assert lowered == expected.strip()


def test_activations_of_one_name_keep_their_own_kernels():
    x = jnp.ones(3)
    for op in (nonlin.ops.exp, nonlin.ops.tanh):
        f = nonlin.activation(lambda x: op(x))  # noqa: B023
        assert_same_bits(np.asarray(f(x)), f(np.asarray(x)))


def test_a_sharded_array_stays_sharded():
    run_python(
        """
        import jax, numpy as np, nonlin
        from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

        values = np.random.default_rng(0).normal(size=(6, 100)).astype("f4")
        for kind in (AxisType.Auto, AxisType.Explicit):
            mesh = jax.make_mesh((2,), ("rows",), (kind,))
            x = jax.device_put(values, NamedSharding(mesh, P("rows")))
            by_hand = jax.shard_map(nonlin.gelu, mesh=mesh, in_specs=P("rows"), out_specs=P("rows"))
            for f, expected in [
                (nonlin.gelu, nonlin.gelu(values)),
                (by_hand, nonlin.gelu(values)),
                (lambda x: jax.vjp(by_hand, x)[1](x)[0], nonlin.gelu.backward(values, values)),
                (lambda x: nonlin.swiglu(x, 2.0), nonlin.swiglu(values, 2.0)),
                (lambda x: jax.vjp(nonlin.gelu, x)[1](x)[0], nonlin.gelu.backward(values, values)),
            ]:
                text = jax.jit(f).lower(x).compile().as_text()
                assert '"nonlin_' in text and "all-gather" not in text and "all-reduce" not in text
                for y in (f(x), jax.jit(f)(x)):
                    assert y.sharding.is_equivalent_to(x.sharding, 2), y.sharding
                    assert (np.asarray(y) == expected).all()
            weight = values[0]
            leaky = jax.shard_map(
                nonlin.prelu, mesh=mesh, in_specs=(P("rows"), P()), out_specs=P("rows")
            )
            with jax.set_mesh(mesh):
                gradient = jax.grad(lambda w: leaky(x, w).sum())(weight)
            assert np.allclose(gradient, np.minimum(values, 0).sum(0), atol=1e-6)
        """,
        env={"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"},
    )


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_16_bit_parameters_gradient_is_summed_in_float32(wrap):
    x, weight = jax.numpy.full((100_000, 2), -0.125, "bfloat16"), jax.numpy.ones(2, "bfloat16")
    gradient = wrap(jax.grad(lambda each: nonlin.leaky_relu(x, each).sum()))(weight)
    assert gradient.dtype == weight.dtype and gradient.tolist() == [-12480, -12480]  # -12500
