import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from tests.support import KEY

HORIZON, DISCOUNT, LINEAR = 4, 0.5, rr.Polynomial(1, homogeneous=True)
NEXT, REWARDS = np.array([[0, 1], [0, 2], [2, 0]]), np.array([[1.0, 0], [1, 0], [3.5, 0]])


def chain(**changes):
    def probe(key, h):
        return divmod(jax.random.randint(key, (), 0, 6), 2)

    fields = dict(horizon=HORIZON, actions=rr.Finite([0, 1]), probe=probe, discount=DISCOUNT)
    fields["step"] = lambda key, h, s, a: (jnp.asarray(REWARDS)[s, a], jnp.asarray(NEXT)[s, a])
    fields["features"] = lambda h, s, a: jax.nn.one_hot(2 * s + a, 6)
    return rr.Simulator(reset=lambda key: 0, **fields | changes)


@pytest.mark.parametrize(("horizon", "expected"), [(HORIZON, 2 - 2 / 16), (None, 2)])
def test_evaluate_discounts(horizon, expected):
    value = rr.evaluate(KEY, chain(horizon=horizon), lambda h, state: 0, 2)
    assert value.mean == pytest.approx(expected, rel=2e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(({"discount": it}, r"in \(0, 1\]") for it in (0, -0.5, 1.01, np.nan, [0.5, 0.5])),
        ({"horizon": None, "discount": 1}, "horizon must be given, or else a discount"),
        ({"horizon": None, "discount": 1 - 1e-9}, "Give a lower discount"),
        ({"allowed": lambda h, s: jnp.ones(3, bool)}, r"a mask of shape \(2,\), got \(3,\)"),
        ({"allowed": lambda h, s: True, "actions": rr.Box(0, 1)}, "masks Finite actions"),
    ],
)
def test_a_bad_discount_or_mask_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        rr.evaluate(KEY, chain(**changes), lambda h, state: 0)


@pytest.mark.parametrize("changes", [{"horizon": None}, {"allowed": lambda h, s: [True, True]}])
def test_plan_leaves_endless_and_masked_problems_to_solve(changes):
    with pytest.raises(ValueError, match=r"rr\.solve takes"):
        rr.plan(KEY, chain(**changes), LINEAR)
