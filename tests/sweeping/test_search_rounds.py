import dataclasses
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from jaxrl_recover.storage.identity import fingerprint
from tests.planning.drift import drift
from tests.support import KEY, Line, Linear, fresh_error, gaussian, samples


def operations(function, **options):
    return fingerprint(jax.make_jaxpr(partial(function, **options))(KEY).jaxpr).digest


@pytest.mark.slow
def test_a_second_pass_solves_what_one_round_could_not():
    truths, xs, ys = zip(*(samples(seed, 8, 3, 60) for seed in range(24)), strict=True)

    def recover(key, x, y, search_rounds=None):
        fit = rr.recover(key, rr.TwoLayer(3), x, y, search_rounds=search_rounds)
        return {"ok": fit.ok, "model": fit.model, "rerun": search_rounds is None}

    with warnings.catch_warnings(action="ignore", category=rr.RecoveryWarning):
        found = rr.sweep(KEY, recover, list(xs), list(ys), chunk=5, first_rounds=1)
    assert (found["ok"] & found["rerun"]).any()
    assert (found["ok"] & ~found["rerun"]).any()
    for index in np.flatnonzero(found["ok"]):
        model = jax.tree.map(lambda leaf, index=index: leaf[index], found["model"])
        assert fresh_error(model, truths[index]) < 1e-8


@pytest.mark.parametrize("family", [rr.LowRank((3,)), rr.Ridge(1, 2), Linear()], ids=repr)
def test_the_limit_reaches_each_search(family):
    recover = partial(rr.recover, family=family, x=gaussian(0, 30, 3), y=gaussian(1, 30))
    assert operations(recover, search_rounds=1) != operations(recover)


def test_a_search_on_noisy_labels_is_not_cut_short():
    x, y = gaussian(0, 30, 3), gaussian(1, 30)
    recover = partial(rr.recover, family=Linear(), x=x, y=y, noisy=True)
    assert operations(recover, search_rounds=1) == operations(recover)


@pytest.mark.parametrize("planner", [rr.plan, rr.plan_online])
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
