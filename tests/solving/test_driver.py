"""The driver, with methods whose policies and their values are known beforehand."""

import dataclasses
import io
import re
import sys
import time
from functools import partial
from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxrl_recover as rr
from jaxrl_recover._jax import pytree, replace
from jaxrl_recover.solving import search
from jaxrl_recover.solving.choice import Choice
from jaxrl_recover.solving.doubts import Doubt
from jaxrl_recover.solving.settings import DriverSettings, EvaluatorSettings
from tests.support import KEY

SOLVE = sys.modules["jaxrl_recover.solving.solve"]


def step(key, h, state, action):
    return 10.0 - (action[0] - state) ** 2 + 0.1 * jax.random.normal(key), state


SIM = rr.Simulator(
    horizon=2,
    actions=rr.Box(-2, 2),
    step=step,
    reset=lambda key: jax.random.rademacher(key, (), float),
)


@pytree
class Gain:
    """Its return is `20 - 2 (1 - gain)^2`. No constant earns over 18."""

    gain: float

    def __call__(self, h, state):
        return jnp.reshape(self.gain * state, 1)


rr.register(Gain, "tests.Gain")


@dataclasses.dataclass(frozen=True)
class Scripted:
    """It proposes these gains in turn. `CALLS` records the steps of every instance."""

    gains: tuple[float, ...]
    doubt: int = 0

    def init(self, key, sim, start):
        return rr.MethodState(work=0)

    def step(self, key, sim, state):
        CALLS.append(state.work)
        if len(CALLS) == CALLS.interrupt_at:
            raise KeyboardInterrupt
        count = state.work + 1
        return state._replace(
            work=count,
            steps=10 * count,
            ready=True,
            done=count == len(self.gains),
            doubt_flags=self.doubt,
        )

    def policies(self, sim, state):
        return [Gain(self.gains[state.work - 1])]


class Calls(list):
    interrupt_at = None


CALLS = Calls()


@pytest.fixture(autouse=True)
def no_calls_yet():
    CALLS.clear()
    CALLS.interrupt_at = None


@pytest.fixture
def clock(monkeypatch):
    """A minute passes in each step of a method."""
    now = SimpleNamespace(monotonic=lambda: time.monotonic() + 60 * len(CALLS))
    monkeypatch.setattr(search, "time", now)


def solve(*gains, **options):
    return rr.solve(KEY, SIM, method=Scripted(gains), **options)


def test_the_best_policy_is_kept_and_measured():
    result = solve(0.2, 0.9, 0.5)
    assert result.method == "Scripted" and result.policy(0, 1.0) == 0.9 and not result.doubts
    assert abs(result.value.mean - 19.98) < 4 * result.value.stderr < 0.01
    np.testing.assert_allclose(result.pass_values, [18.72, 19.98, 19.5], atol=0.01)
    with pytest.raises(ValueError, match="no method has learned a Q"):
        result.q(0, 1.0, [0.0])


def test_it_stops_when_more_work_gains_nothing():
    assert solve(0.9, *[0.8] * 100).policy(0, 1.0) == 0.9 and len(CALLS) == 9


def test_the_settings_tune_the_search_and_its_episodes(monkeypatch):
    monkeypatch.setattr(SOLVE, "DriverSettings", partial(DriverSettings, patience=2))
    usual = solve(0.9, *[0.8] * 100)
    assert len(CALLS) == 3
    fewer = partial(EvaluatorSettings, selection_episodes=EvaluatorSettings.selection_episodes // 4)
    monkeypatch.setattr(SOLVE, "EvaluatorSettings", fewer)
    noisier = solve(0.9, *[0.8] * 100)
    assert float(noisier.value.stderr) == pytest.approx(2 * float(usual.value.stderr), rel=0.05)


@pytest.mark.parametrize(("gain", "winner"), [(0.7, "Scripted"), (0.95, "start")])
def test_the_answer_is_never_worse_than_start(gain, winner):
    result = solve(0.5, 0.9, 0.9, start=Partial(lambda gain, h, state: [gain * state], gain))
    assert (result.method, result.policy(0, 1.0)) == (winner, max(gain, 0.9))
    assert solve(0.5, 0.5, start=result).policy(0, 1.0) == max(gain, 0.9)


@pytest.mark.parametrize(
    ("gains", "doubt"), [((0.2, 0.8), "still improving"), ((0.0, 0.0), "constant or random")]
)
@pytest.mark.usefixtures("unchecked")
def test_a_doubt_is_listed_printed_and_warned(gains, doubt):
    with pytest.warns(rr.RecoveryWarning, match=doubt) as caught:
        result = solve(*gains)
    assert len(result.doubts) == 1 and doubt in result.doubts[0] and doubt in repr(result)
    assert caught[0].filename == __file__


def test_policies_that_each_win_from_some_starts_put_the_best_in_doubt():
    """Either gain is right for one sign of the start, and the two together earn 20."""

    def step(key, h, state, action):
        return 10.0 - (action[0] - state * jnp.where(state > 0, 1, 0.2)) ** 2, state

    with pytest.warns(rr.RecoveryWarning, match="more from some starts"):
        rr.solve(KEY, dataclasses.replace(SIM, step=step), method=Scripted((1.0, 0.2, 0.2)))


class Second(Scripted):
    pass


def offer(monkeypatch, *methods, always_tried=1):
    monkeypatch.setattr(SOLVE, "choose", lambda *_: Choice(methods, always_tried))


@pytest.mark.parametrize(
    ("doubt", "always_tried", "gains", "winner", "calls"),
    [
        (0, 1, (1.0, 1.0), "Scripted", 2),
        (0, 2, (1.0, 1.0), "Second", 4),
        (Doubt.JUMPS, 1, (1.0, 1.0), "Second", 4),
        (Doubt.JUMPS, 1, (0.5, 0.5, 1.0), "Scripted", 4),  # It trails, and has stopped gaining.
    ],
)
def test_a_second_method_has_a_trial_if_it_is_always_tried_or_the_first_is_in_doubt(
    doubt, always_tried, gains, winner, calls, monkeypatch
):
    offer(monkeypatch, Scripted((0.9, 0.9), int(doubt)), Second(gains), always_tried=always_tried)
    result = rr.solve(KEY, SIM)
    assert (result.method, result.doubts, len(CALLS)) == (winner, (), calls)


def test_a_winner_that_was_still_improving_stays_in_doubt_after_a_trial(monkeypatch):
    offer(monkeypatch, Scripted((0.2, 0.8)), Second((0.5, 0.5)), always_tried=2)
    with pytest.warns(rr.RecoveryWarning, match="still improving"):
        rr.solve(KEY, SIM)


@pytest.mark.slow
def test_a_result_given_as_start_keeps_to_new_limits():
    narrow = dataclasses.replace(SIM, limits=lambda h, state: (-0.9, 0.9))
    result = rr.solve(KEY, narrow, method=Scripted((0.5, 0.5)), start=solve(1.0, 1.0))
    assert result.policy(0, 1.0) == 0.9


@pytest.mark.usefixtures("clock")
def test_no_method_begins_after_the_time_limit(monkeypatch):
    offer(monkeypatch, Scripted((0.9, 0.9)), Second((1.0,)), always_tried=2)
    monkeypatch.setattr(Second, "init", None)
    with pytest.warns(rr.RecoveryWarning, match="more seconds"):
        assert rr.solve(KEY, SIM, seconds=100).method == "Scripted"


@pytest.mark.slow
def test_a_value_that_contradicts_its_q_is_in_doubt():
    def machine(pay):
        def step(key, h, state, action):
            return pay * (action == state), state

        return rr.Simulator(
            horizon=2,
            actions=rr.Finite([0, 1]),
            step=step,
            reset=lambda key: 1 * jax.random.bernoulli(key),
        )

    @dataclasses.dataclass(frozen=True)
    class Stale(Scripted):
        def policies(self, sim, state):
            return [policy]

    policy = rr.solve(KEY, machine(2.0)).policy
    policy = replace(policy, greedy=policy.greedy.at[1].set(0))  # It earns 1.5, and expects 4.
    with pytest.warns(rr.RecoveryWarning, match="contradicts"):
        result = rr.solve(KEY, machine(1.0), method=Stale((0,)))
    assert result.predicted == 4 and result.gap.mean > 0.4


@pytest.mark.usefixtures("clock")
def test_seconds_returns_the_best_so_far():
    with pytest.warns(rr.RecoveryWarning, match="still improving"):
        result = solve(0.1, 0.3, 0.7, 1.0, 1.0, seconds=170)
    assert len(CALLS) == 3 and abs(result.value.mean - 19.82) < 0.01


@pytest.mark.usefixtures("clock")
def test_after_an_interrupt_a_call_gives_the_best_so_far_or_goes_on(tmp_path):
    gains, path = (0.1, 0.9, 0.3, 1.0, 1.0), tmp_path / "run"
    whole = solve(*gains)
    CALLS.clear()
    CALLS.interrupt_at = 4
    with pytest.raises(KeyboardInterrupt):
        solve(*gains, checkpoint=path)
    assert solve(*gains, checkpoint=path, seconds=100).policy(0, 1.0) == 0.9 and len(CALLS) == 4
    resumed = solve(*gains, checkpoint=path)
    assert CALLS == [0, 1, 2, 3, 3, 4] and resumed.steps == whole.steps
    chex.assert_trees_all_equal(jax.tree.leaves(resumed), jax.tree.leaves(whole))
    with pytest.raises(ValueError, match="start was False, and is now True"):
        solve(*gains, checkpoint=path, start=whole)


@pytest.mark.slow
def test_seconds_limit_the_steps_of_a_slow_host(monkeypatch):
    """Each step takes a millisecond on the clock that times them."""
    taken = []

    def step(rng, h, wear, repair):
        taken.append(h)
        return (-1.0, 0) if repair else (3.0 - wear, min(wear + int(rng.random() < 0.6), 5))

    clock = SimpleNamespace(perf_counter=lambda: len(taken) / 1000)
    monkeypatch.setattr("jaxrl_recover.solving.diagnose.time", clock)
    sim = rr.envs.from_python(horizon=3, actions=rr.Finite([0, 1]), step=step, reset=lambda rng: 0)
    assert rr.solve(KEY, sim, seconds=60).value.mean > 7 and 5000 < len(taken) < 60_000


@pytest.mark.parametrize("terminal", [True, False])
def test_one_bar_shows_by_default_in_a_terminal(terminal, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    solve(0.9, 0.9)
    assert screen.getvalue().count("\n") == terminal == bool(re.search("100%", screen.getvalue()))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"seconds": 0}, ValueError, "seconds must be positive"),
        ({"seconds": "1"}, TypeError, "seconds must be a single number"),
        ({"start": 3}, TypeError, "start must be a policy"),
        ({"start": lambda h, s: [9.0]}, ValueError, "not in actions"),
        ({"method": "Tabular"}, TypeError, r"such as rr.Tabular\(\)"),
        ({"method": rr.Tabular}, TypeError, r"such as rr.Tabular\(\)"),
        ({"method": rr.Tabular(), "width": 4}, ValueError, "settings of Backward"),
    ],
)
def test_a_bad_option_names_its_cause(options, error, message):
    with pytest.raises(error, match=message):
        rr.solve(KEY, SIM, **options)


def test_an_average_takes_no_horizon_or_discount():
    with pytest.raises(ValueError, match="takes no horizon or discount"):
        dataclasses.replace(SIM, average=True)


@dataclasses.dataclass(frozen=True)
class Sampled(Scripted):
    """At each effort it has one gain, with a bound of these gaps from so many draws."""

    gaps: tuple[float, ...] = ()
    draws: tuple[int, ...] = ()
    rewards: tuple[int, ...] = (10, 10, 10)
    effort: int = 0

    def step(self, key, sim, state):
        CALLS.append(jax.random.key_data(key).tolist())
        own = 20 - 2 * (1 - self.gains[self.effort]) ** 2
        row = [
            own + self.gaps[self.effort],
            own,
            self.draws[self.effort],
            self.rewards[self.effort],
        ]
        bounds = np.tile(row, (8, 1)) if row[2] else None
        return state._replace(work=1 + self.effort, ready=True, done=True, bounds=bounds)


@pytest.mark.filterwarnings("ignore:The policy could not")
@pytest.mark.parametrize(
    ("draws", "gain", "rounds"),
    [((1, 4, 16), 1.0, 3), ((1, 4, 3), 0.9, 3), ((1, 4, 0), 0.9, 3), ((1, 1, 4), 0.9, 2)],
)
def test_a_retry_extends_a_methods_own_sample_or_is_the_last(draws, gain, rounds):
    method = Sampled((0.8, 0.9, 1.0), gaps=(1, 1, 0), draws=draws)
    result = rr.solve(KEY, SIM, method=method, epsilon=0.1)
    assert result.policy(0, 1.0) == gain and result.ok == (gain == 1)
    assert [CALLS[0]] * rounds == CALLS


@pytest.mark.parametrize(("rewards", "gain"), [((900, 900, 900), 0.8), ((900, 10, 900), 1.0)])
def test_a_larger_sample_beats_the_episodes_unless_it_lacks_a_large_reward(rewards, gain):
    method = Sampled((0.9, 0.8, 1.0), gaps=(1, 0, 0), draws=(1, 4, 16), rewards=rewards)
    result = rr.solve(KEY, SIM, method=method, epsilon=0.1)
    assert result.policy(0, 1.0) == gain and result.ok


def test_a_larger_budget_retries_after_the_samples_had_ceased_to_grow(tmp_path):
    method = Sampled((0.8, 0.9, 1.0), gaps=(1, 1, 0), draws=(4, 3, 16))
    run = partial(rr.solve, KEY, SIM, method=method, epsilon=0.1, checkpoint=tmp_path / "run")
    for _ in range(2):
        with pytest.warns(rr.RecoveryWarning, match="could not be certified"):
            assert run(budget=100_000).policy(0, 1.0) == 0.8
    assert run(budget=200_000).ok and len(CALLS) == 3
