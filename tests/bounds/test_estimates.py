"""What episodes and paths show together, on samples made by hand."""

import numpy as np
import pytest

from jaxrl_recover.bounds.estimates import Episodic, estimates, smallest_chance
from jaxrl_recover.bounds.relaxation import PathSums
from jaxrl_recover.solving.diagnose import Facts
from jaxrl_recover.solving.importance import REPLICATES

NOISY = Facts(None, noisy=True, random_start=False, timed=False, on_host=False)


def sample(count, noise, losses=0):
    """Returns of about 30, of which some lose 15 times their number in all."""
    found = 30 + noise * np.random.default_rng(count).normal(size=count)
    found[:losses] -= 15 * count / max(losses, 1)
    return found


def paths_of(own, draws=64):
    return PathSums(own, own, draws * len(own))


@pytest.mark.parametrize("noise", [0.0, 0.1])
@pytest.mark.parametrize("losses", [1, 40])
def test_a_loss_that_only_the_episodes_met_counts_in_the_value_and_the_gap(noise, losses):
    plain = Episodic.of(sample(100_000, noise, losses), NOISY)
    value, _, gap = estimates(plain, paths := paths_of(sample(64, noise / 8)))
    assert value.mean == pytest.approx(15, abs=0.01) and value.stderr > 2
    assert gap.stderr >= plain.missed_by(paths) >= 15


@pytest.mark.parametrize(("noise", "losses"), [(0.0, 1), (0.0, 40), (0.1, 40)])
def test_a_loss_that_only_the_paths_met_counts_in_the_value(noise, losses):
    plain = Episodic.of(sample(1000, noise), NOISY)
    value = estimates(plain, paths_of(sample(4096, noise / 8, losses)))[0]
    assert value.mean == pytest.approx(15, abs=0.01) and value.stderr > 2


def test_samples_that_agree_are_weighed_by_their_precisions():
    plain, paths = Episodic.of(sample(6400, 1), NOISY), paths_of(sample(100, 1 / 8))
    assert estimates(plain, paths)[0].stderr == pytest.approx(12_800**-0.5, rel=0.1)
    assert plain.missed_by(paths) == 0 and plain.allowing_for(paths, 1) is plain
    assert smallest_chance(plain, paths) == 3 / 6400 == smallest_chance(plain, None)


def test_episodes_that_missed_a_models_rare_outcome_are_not_precise():
    """One step in 10,000 loses 10,000, so an episode's deviation is 100."""
    own = -np.random.default_rng(0).binomial(10**6, 1e-4, 64) / 100
    plain = Episodic.of(sample(2500, 0.1), NOISY)
    widened = plain.allowing_for(PathSums(own, own, np.full(64, 10**6)), 1)
    assert widened.value.stderr == pytest.approx(2, rel=0.2)


def test_the_error_of_shared_pools_does_not_shrink_with_the_paths():
    errors = np.random.default_rng(0).normal(size=REPLICATES)
    own = np.tile(errors, 1000) + sample(1000 * REPLICATES, 1)
    expected = errors.std(ddof=1) / REPLICATES**0.5
    assert PathSums(own, own, pooled=True).stderr(own) == pytest.approx(expected, rel=0.05)
