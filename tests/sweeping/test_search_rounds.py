import dataclasses
import warnings
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from jaxrl_recover.storage.identity import fingerprint
from tests.planning.drift import drift
from tests.support import KEY, Line, Linear, gaussian


def operations(function, **options):
    return fingerprint(jax.make_jaxpr(partial(function, **options))(KEY).jaxpr).digest


class Wave(NamedTuple):
    frequency: jax.Array

    def __call__(self, x):
        return jnp.sin(x @ self.frequency)


@dataclasses.dataclass(frozen=True)
class Waves(Linear):
    """Descent finds the frequency only from a start that is near it."""

    def init(self, key, x, y):
        return Wave(3 * jax.random.normal(key, x.shape[1:]))


@pytest.mark.slow
def test_a_second_pass_solves_what_one_round_could_not():
    truths, xs = 2 * gaussian(0, 24, 2), gaussian(1, 24, 40, 2)
    ys = np.sin(np.einsum("pnd,pd->pn", xs, truths))

    def recover(key, x, y, search_rounds=None):
        fit = rr.recover(key, Waves(), x, y, search_rounds=search_rounds)
        return {"ok": fit.ok, "model": fit.model, "rerun": search_rounds is None}

    with warnings.catch_warnings(action="ignore", category=rr.RecoveryWarning):
        found = rr.sweep(KEY, recover, xs, ys, chunk=5, first_rounds=1)
    ok = np.asarray(found["ok"])
    assert (ok & found["rerun"]).any() and (ok & ~found["rerun"]).any()
    np.testing.assert_allclose(found["model"].frequency[ok], truths[ok], rtol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", [rr.TwoLayer(2), rr.LowRank((3,)), rr.Ridge(1, 2), Linear()], ids=repr
)
def test_the_limit_reaches_each_search(family):
    recover = partial(rr.recover, family=family, x=gaussian(0, 30, 3), y=gaussian(1, 30))
    assert operations(recover, search_rounds=1) != operations(recover)


@pytest.mark.slow
def test_a_search_on_noisy_labels_is_not_cut_short():
    x, y = gaussian(0, 30, 3), gaussian(1, 30)
    recover = partial(rr.recover, family=Linear(), x=x, y=y, noisy=True)
    assert operations(recover, search_rounds=1) == operations(recover)


@pytest.mark.parametrize("planner", [rr.plan, rr.plan_online])
@pytest.mark.slow
def test_planners_pass_the_limit_to_a_family_that_takes_it(planner):
    seen = set()

    @dataclasses.dataclass(frozen=True)
    class Watching(Linear):
        def fit(self, key, x, y, *, noisy, method, tolerance, search_rounds=None):
            seen.add(search_rounds)
            return rr.Estimate(Line(x[0]), jnp.bool_(True))

    jax.eval_shape(lambda key: planner(key, drift(), Watching(), search_rounds=3).ok, KEY)
    assert seen == {3}
    with pytest.raises(ValueError, match="search_rounds"):
        planner(KEY, drift(), Linear(), search_rounds=0)
