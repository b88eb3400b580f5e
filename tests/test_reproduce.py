import dataclasses
import functools
import importlib
import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrl_recover as rr
from scripts.reproduce import plans, scaling
from scripts.reproduce import study as studies
from scripts.reproduce.__main__ import CLAIMS, PAGE, report
from scripts.reproduce.peers import Trained
from scripts.reproduce.study import RESULTS, Sizes, Study, command
from scripts.reproduce.verdicts import Bound, Held, PowerLaw, by_trials
from tests.support import KEY, fresh_error, samples


@given(needed=st.floats(10, 1e5), guess=st.floats(10, 1e5), exponent=st.floats(0.3, 1))
def test_the_search_finds_where_a_power_law_crosses(needed, guess, exponent):
    found = scaling.search(lambda n: 0.1 * (needed / n) ** exponent, 0.1, guess, 2, 10**6)
    assert found.value == pytest.approx(needed)


@pytest.mark.parametrize("failure", [1.0, math.nan, math.inf])
def test_a_sharp_threshold_is_bracketed_and_a_floor_is_out_of_reach(failure):
    found = scaling.search(lambda n: failure if n < 500 else 0, 1e-4, 100, 1.25, 10**6)
    assert found.low < 500 <= found.high < 1.26 * found.low
    assert found.low < found.value < found.high
    assert math.isinf(scaling.search(lambda n: failure, 1e-4, 100, 2, 10**6).value)


def test_a_search_that_fails_at_its_limit_looks_lower_and_the_table_says_so(tmp_path, monkeypatch):
    losses = {2048: 0.09, 8192: 0.06, 32_768: 0.0003, 131_072: 0.2}

    def errors(setting, family, dim, count, seeds):
        return [[losses[count], 0.5]]

    def row():
        study = Study("erratic", tmp_path / str(losses[32_768]), Sizes())
        method = plans.Method("A", rr.TwoLayer(3), (6, 12), lambda d: 2**17, "C0", Bound(1))
        target, (axes,) = plans.Target("suboptimality", 0.02, range(1)), study.panels("", 1)
        plans.against_dimension(study, axes, plans.Setting("tanh_mdp"), [method], target, "here")
        return [study.tables[0]["rows"][0][it] for it in ("Labels", "Exponent", "Held")]

    monkeypatch.setattr(plans, "errors", errors)
    assert row() == ["Met at 32,768, missed at 131,072", "Erratic at 6", Held.NOT_SETTLED]
    losses[32_768] = 0.1
    assert row() == ["", "Out of reach", Held.NOT_REACHED]


def test_a_success_counts_only_if_it_lasts():
    assert scaling.first_lasting([True, False, True, True]) == 2
    assert scaling.first_lasting([True, False]) is None


def test_an_exponent_leaves_out_what_was_not_reached():
    estimates = [scaling.Estimate(3 * x**1.5) for x in (2, 4, 16)] + [scaling.Estimate()]
    law = scaling.fit_power_law((2, 4, 16, 64), estimates)
    assert (law.exponent, law.sizes, law.missed) == (pytest.approx(1.5), (2, 4, 16), 1)


def test_a_stopped_study_repeats_no_measurement(tmp_path):
    calls = []

    def square(x):
        calls.append(x)
        return [x**2, np.inf]

    Study("squares", tmp_path, Sizes()).measure(square, 3)
    resumed = Study("squares", tmp_path, Sizes())
    assert [resumed.measure(square, x)[0] for x in (3, 4)] == [9, 16]
    assert calls == [3, 4]
    resumed.write()
    saved = json.loads((tmp_path / "squares.json").read_text())
    assert saved["measurements"] == {"square(3,)": [9, np.inf], "square(4,)": [16, np.inf]}


def test_other_sizes_touch_neither_the_recorded_results_nor_their_progress(tmp_path, monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Own(Sizes):
        dims: tuple[int, ...] = (4, 8)

    calls = []

    def one():
        calls.append(1)
        return 1

    def toy(study, sizes):
        study.measure(one)
        study.judge(str(sizes.dims), str(study.seeds()))

    monkeypatch.setattr(studies, "RESULTS", tmp_path)
    main = command(toy, Own(seeds=2, dims=(3,)), small_data=True)
    main(["--keep-progress"])
    recorded = (tmp_path / "toy.json").read_text()
    main(["--quick", "--dims", "5", "6", "--first-seed", "7"])
    (other,) = tmp_path.glob("other/*/toy.json")
    assert json.loads(other.read_text())["sizes"] == {"seeds": 2, "first_seed": 7, "dims": [5, 6]}
    assert "range(7, 9)" in other.read_text()
    main(["--seeds", "3", "--folder", str(tmp_path / "mine")])
    for flags in (["--seeds", "3"], ["--quick"]):
        with pytest.raises(SystemExit, match="another --folder"):
            main([*flags, "--folder", str(tmp_path)])
    assert len(calls) == 3
    assert (tmp_path / "toy.json").read_text() == recorded
    assert len(list(tmp_path.glob(".progress/*"))) == 1


@pytest.mark.parametrize("name", CLAIMS)
def test_each_script_takes_its_seeds_on_the_command_line(name, capsys):
    with pytest.raises(SystemExit):
        importlib.import_module(f"scripts.reproduce.{name}").main(["--help"])
    assert "--first-seed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("bound", "law", "held"),
    [
        (Bound(1), PowerLaw(1.1, 0.05, (6, 12, 48)), Held.YES),
        (Bound(1), PowerLaw(0.2, 0.05, (6, 12, 48)), Held.YES),
        (Bound(1), PowerLaw(1.17, 0.17, (6, 12, 48)), Held.NOT_SETTLED),
        (Bound(1), PowerLaw(1.4, 0.1, (6, 12, 48)), Held.NOT_SETTLED),
        (Bound(1), PowerLaw(1.5, 0.1, (6, 12, 48)), Held.NO),
        (Bound(1), PowerLaw(1.0, 0.0, (6, 12, 24)), Held.NOT_SETTLED),
        (Bound(1), PowerLaw(1.0, 0.0, (6, 48)), Held.NOT_SETTLED),
        (Bound(1), PowerLaw(1.0, 0.0, (6, 12, 48), missed=1), Held.NOT_SETTLED),
        (Bound(1), PowerLaw(math.nan, math.nan, (), missed=4), Held.NOT_REACHED),
        (Bound(-0.5), PowerLaw(-0.2, 0.05, (1, 4, 16)), Held.NO),
        (Bound(0), PowerLaw(0.2, 0.01, (1, 4, 16)), Held.YES),
        (Bound(2, upper=False), PowerLaw(3.0, 0.1, (1, 4, 16), missed=1), Held.YES),
        (Bound(2, upper=False), PowerLaw(1.0, 0.1, (1, 4, 16)), Held.NO),
    ],
)
def test_the_rule_for_an_exponent(bound, law, held):
    assert bound.judge(law) == held


def test_the_rule_for_trials():
    verdicts = [by_trials(np.arange(10) < count) for count in (5, 6, 8, 9)]
    assert verdicts == [Held.NO, Held.NOT_SETTLED, Held.NOT_SETTLED, Held.YES]


def test_the_report_says_which_claims_failed(tmp_path):
    study = Study("threshold", tmp_path, Sizes())
    cubic = scaling.fit_power_law((1, 4, 16), [scaling.Estimate(x**3) for x in (1, 4, 16)])
    for exponent in (1, 3):
        study.judge_exponent("In d", cubic, Bound(exponent))
    study.write()
    lines = report(tmp_path, ["threshold"]).splitlines()
    assert lines[-2:] == [
        "| In d | 3.00 ± 0.00 (1 to 16) | ≤ 1 | **No** |",
        "| In d | 3.00 ± 0.00 (1 to 16) | ≤ 3 | Yes |",
    ]


@pytest.mark.slow
def test_suboptimality_is_the_distance_from_the_known_optimum():
    build_once = functools.cache(lambda build: build(KEY, dim=6, horizon=3))
    for build, many_starts in (
        (rr.envs.gap_mdp, False),
        (rr.envs.tanh_mdp, False),
        (rr.envs.tanh_mdp, True),
    ):
        problem = build_once(build)
        best, myopic = (
            plans.suboptimality(problem, it, many_starts)
            for it in (problem.optimal_policy, problem.myopic_policy)
        )
        assert best == pytest.approx(0, abs=1e-12)
        assert myopic > 0
        assert many_starts or myopic == pytest.approx(
            problem.optimal_return - problem.myopic_return
        )


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["Adam", "L-BFGS"])
def test_the_peers_learn_a_teacher(optimizer):
    truth, x, y = samples(0, 5, 2, 300)
    fit = rr.recover(KEY, Trained(6, optimizer=optimizer), x, y)
    assert fresh_error(fit.model, truth) < 0.01


def test_the_page_shows_the_recorded_results():
    assert (RESULTS / PAGE).read_text() == report(RESULTS, CLAIMS)
