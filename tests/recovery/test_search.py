"""The rounds of a search, and the stages that each call compiles."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from jaxrl_recover.recovery.rounds import Round, run_rounds
from tests.recovery.shared import FAMILY, X
from tests.support import KEY, compilations, samples


def best_round(errors):
    """Rounds with these errors. One of 0 is a match, and a gain of under half is no progress."""

    def outcome(number, error):
        return Round(jnp.int32(number), error, error, error == 0, error == 0, jnp.int32(2))

    nothing = outcome(-1, jnp.full_like(errors[0], jnp.inf))
    return run_rounds(lambda number, _: outcome(number, errors[number]), nothing, 5, min_gain=2)


def test_rounds_end_at_a_match_at_the_limit_or_when_they_make_no_progress():
    cases = [
        ([9, 0, 0, 0, 0, 0], 1),
        ([81, 27, 9, 3, 1, 0], 4),
        ([9, 8, 10, 0, 0, 0], 1),
        ([9, 10, 4, 5, 3, 0], 4),
        ([np.nan, np.nan, 0, 0, 0, 0], -1),
    ]
    errors, best = jnp.array([it for it, _ in cases], float), [it for _, it in cases]
    assert [best_round(it) for it in errors] == best
    assert jax.vmap(best_round)(errors).tolist() == best


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxrl_recover.RecoveryWarning")
def test_a_fallback_compiles_when_it_is_first_reached_and_no_stage_compiles_twice():
    _, x, y = samples(0, 7, 3, 701)  # A shape that no other test has compiled.
    with compilations() as easy:
        assert rr.recover(KEY, FAMILY, x, y).ok
    with compilations() as hard:
        assert not rr.recover(KEY, FAMILY, x, y + np.sin(x[:, 0])).ok
    assert "conjugate_descent" in easy
    assert "descend" not in easy
    assert "_simplify" in hard
    # The pipeline and the search each have their own kind of round to record.
    assert len(set(easy + hard)) == len(easy + hard) - 1
    assert hard.count("_record") == 2


@pytest.mark.slow
def test_a_good_start_compiles_no_search():
    truth, x, y = samples(0, 3, 2, 53)
    with compilations() as names:
        assert rr.recover(KEY, rr.TwoLayer(2), x, y, start=truth).ok
    assert "refine" in names
    assert "descend" not in names


@pytest.mark.slow
def test_a_subclass_with_a_fit_of_its_own_is_compiled_once():
    calls = []

    @dataclasses.dataclass(frozen=True)
    class Counted(rr.Polynomial):
        def fit(self, key, x, y, *, noisy, method, tolerance):
            calls.append(x)
            return super().fit(key, x, y, noisy=noisy, method=method, tolerance=tolerance)

    assert all(rr.recover(KEY, Counted(1), X, X[:, column]).ok for column in range(2))
    assert len(calls) == 1
