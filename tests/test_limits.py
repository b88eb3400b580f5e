"""Work past a limit is refused at once. It is tried in a process with little memory and time."""

import re
import subprocess
import sys

import pytest

PREAMBLE = """
import dataclasses, resource, jax, jax.numpy as jnp, numpy as np, jaxrl_recover as rr
jax.config.update("jax_platforms", "cpu")
resource.setrlimit(resource.RLIMIT_DATA, (8 * 2**30,) * 2)
key, line, wide = jax.random.key(0), rr.Polynomial(1), rr.TwoLayer(3_000_000)
sim = rr.Simulator(
    horizon=2, actions=rr.Box(-1, 1), features=lambda h, s, a: s,
    step=lambda key, h, s, a: (s[0], s), reset=lambda key: jnp.zeros(64),
    locate=lambda h, x: (x, jnp.zeros(1)),
)
lasting = lambda horizon: dataclasses.replace(sim, horizon=horizon)
ones = lambda *shape: np.broadcast_to(np.float32(1), shape)
x, y = ones(100, 8), ones(100)
def refusal(call):
    try:
        eval(call)
    except ValueError as error:
        return repr(error)
"""
MEMORY = r"needs at least [\d,.]+ GB of memory, and the limit.*"
UNITS = r"the limit is 4,096 (units|terms), got 3,000,000: .* GB or more. Use fewer"
REFUSALS = {
    "rr.recover(key, wide, x, y)": UNITS,
    "rr.recover(key, wide, x, y, start=rr.Network([1], x[:1]))": UNITS,
    "jax.jit(lambda y: rr.recover(key, wide, x, y))(y)": UNITS,
    "rr.recover(key, rr.LowRank((3,) * 3_000_000), x, y)": UNITS,
    "rr.extract(key, wide, np.sum, 8)": UNITS,
    "rr.plan(key, sim, wide, samples=100)": UNITS,
    "rr.recover(key, rr.TwoLayer(4000), ones(10**6, 2), ones(10**6))": MEMORY + "fewer of either",
    "rr.recover(key, rr.baselines.AdamNetwork(10**8), x, y)": MEMORY + "fewer units",
    "rr.recover(key, line, ones(10**9, 64), ones(10**9))": MEMORY + "Chunks",
    "rr.decompose(key, ones(3000, 3000, 3000), 2)": MEMORY + "smaller subspace",
    "rr.extract(key, rr.TwoLayer(2), np.sum, 10**10)": MEMORY + "smaller dim",
    "rr.plan(key, sim, line, samples=400_000_000)": MEMORY + "fewer samples",
    "rr.plan_online(key, lasting(1000), line, samples=1_000_000)": MEMORY + "fewer samples",
    "rr.plan(key, lasting(2_000_000_000), line)": MEMORY + "Shorten the horizon",
    "rr.evaluate(key, sim, lambda h, s: s[:1], episodes=400_000_000)": MEMORY + "fewer episodes",
    "rr.solve(key, sim, samples=400_000_000)": r"samples must be at most [\d,]+ to fit in memory",
    "rr.solve(key, sim, width=3_000_000)": "width must be at most 128",
    "rr.solve(key, lasting(2_000_000_000))": "the horizon times the numbers in a state and",
}


@pytest.mark.slow
def test_work_past_a_limit_is_refused_before_anything_large_is_allocated():
    script = f"{PREAMBLE}for call in {list(REFUSALS)}: print(refusal(call))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=90)
    assert done.returncode == 0, (done.stdout, done.stderr)
    messages = done.stdout.decode().splitlines()
    for (call, pattern), message in zip(REFUSALS.items(), messages, strict=True):
        assert re.search(pattern, message), call
