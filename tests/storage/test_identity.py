import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from jaxrl_recover.storage import identity
from tests.support import KEY


def machine(cost=1.0, prize=5.0):
    """No probe reaches the prize, and the penalty dwarfs the cost."""

    def step(key, h, wear, repair):
        usual = jnp.where(repair, -cost, jnp.where(wear == 1, -1e9, 0.0))
        return jnp.where(wear == 1000, prize, usual), wear + 1

    return rr.Simulator(horizon=2, actions=rr.Finite([0, 1]), step=step, reset=lambda key: 0)


@pytest.mark.slow
def test_a_simulator_is_known_by_its_operations_or_else_by_probes(tmp_path, monkeypatch):
    def solve(sim):
        return rr.solve(KEY, sim, checkpoint=tmp_path / "run")

    assert solve(machine()).value.mean == solve(machine()).value.mean == -1
    with pytest.raises(ValueError, match="the operations or constants of its step differ"):
        solve(machine(prize=6.0))
    monkeypatch.setattr(identity, "_SOURCE", "a later release")
    with pytest.raises(ValueError, match="answers fixed probes differently"):
        solve(machine(cost=1.001))
    assert solve(machine()).value.mean == -1


def test_a_large_entry_hides_no_change_and_round_off_is_none():
    saved = np.float32([-1e9, -1, 0, 3, np.inf, np.nan])
    assert not identity.same_answers([saved], [saved * np.float32([1, 20, 1, 1, 1, 1])])
    assert identity.same_answers([saved], [saved + np.float32([64, 1e-7, 1e-7, 0, 0, 0])])


def test_a_sweep_notices_a_change_on_the_host(tmp_path):
    def function(key):
        like = jax.ShapeDtypeStruct((), np.float32)
        return {"ok": True, "gain": jax.pure_callback(lambda: np.float32(gain), like)}

    def sweep():
        return rr.sweep(KEY[None], function, checkpoint=tmp_path / "run")["gain"][0]

    gain = 1
    assert sweep() == sweep() == 1
    gain = 2
    with pytest.raises(ValueError, match="its code on the host has changed"):
        sweep()
