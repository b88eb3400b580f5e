import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from jaxrl_recover import _device
from jaxrl_recover._device import compiler_options
from jaxrl_recover._jax import branch, compiled, concurrently, loop, raises_host_errors
from tests.support import KEY, compilations, samples


def collatz_steps(halve, triple, start):
    def step(state):
        n, steps = state
        return branch(n % 2 == 0, lambda: halve(n), lambda: triple(n)), steps + 1

    return loop(lambda state: state[0] > 1, step, (start, 0))[1]


def stages():
    def halve(n):
        return n // 2

    def triple(n):
        return 3 * n + 1

    return compiled()(halve), compiled()(triple)


def test_an_eager_stage_compiles_only_when_it_is_reached():
    halve, triple = stages()
    with compilations() as names:
        assert collatz_steps(halve, triple, jnp.int32(16)) == 4
    assert names.count("halve") == 1
    assert "triple" not in names


def test_the_same_loop_runs_eagerly_and_under_jit_and_vmap():
    def steps(start):
        return collatz_steps(*stages(), start)

    starts, known = jnp.array([1, 6, 27]), [0, 8, 111]
    assert [steps(it) for it in starts] == known
    assert [jax.jit(steps)(it) for it in starts] == known
    np.testing.assert_array_equal(jax.vmap(steps)(starts), known)


def test_a_stage_on_constants_runs_within_a_users_jit():
    halve, _ = stages()
    assert jax.jit(lambda: halve(np.int32(10)))() == 5


@pytest.mark.key
def test_the_compiler_takes_our_options_and_they_yield_to_the_users_flags(monkeypatch):
    name = "xla_backend_optimization_level"
    if jax.default_backend() != "cpu":  # The backend must also start before the flags change.
        pytest.skip("only a CPU's compiler is given options")
    monkeypatch.setenv("XLA_FLAGS", f"--{name}=1")
    assert name not in compiler_options(0)
    monkeypatch.delenv("XLA_FLAGS")
    assert compiler_options(0)[name] == 0
    assert compiled(level=0)(lambda n: n + 1)(1) == 2


def test_options_that_the_compiler_refuses_are_left_out(monkeypatch):
    monkeypatch.setattr(_device, "quick_options", lambda level: {"xla_no_such_option": 1})
    monkeypatch.setattr(_device, "_takes_quick_options", _device._takes_quick_options.__wrapped__)
    assert compiler_options(0) == {}
    assert compiled(level=0)(lambda n: n + 1)(1) == 2


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("RESOURCE_EXHAUSTED: Out of memory allocating 4398046511104 bytes.", True),
        # This is what a CPU says of a program whose input could not be allocated.
        ("INTERNAL: Error dispatching computation: Out of memory allocating 4096 bytes.", True),
        ("INTERNAL: Error when calling buffer callback", False),
    ],
)
def test_running_out_of_memory_is_recognised_and_gets_a_remedy(message, expected):
    @raises_host_errors
    @raises_host_errors
    def fail():
        raise jax.errors.JaxRuntimeError(message)

    with pytest.raises(jax.errors.JaxRuntimeError) as caught:
        fail()
    assert _device.is_out_of_memory(caught.value) == expected
    assert len(getattr(caught.value, "__notes__", ())) == expected


def test_threads_keep_the_order_and_the_callers_float_type():
    with jax.enable_x64(False):
        found = concurrently(lambda it: jnp.full((), it, float), range(5), threads=2)
    assert [(it.item(), it.dtype) for it in found] == [(it, "float32") for it in range(5)]


@pytest.mark.slow
def test_the_verdict_that_is_compiled_meanwhile_is_the_one_that_is_used():
    _, x, y = samples(0, 5, 2, 157)
    with compilations() as names:
        rr.recover(KEY, rr.TwoLayer(2), x, y)
    assert [names.count(it) for it in ("_examine", "_pose", "_solve", "_decide")] == [1] * 4
