import dataclasses
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxrl_recover as rr
from jaxrl_recover.planning.objections import Objection
from tests.planning.drift import OPTIMUM, WEIGHTS, drift, features, scaled_step
from tests.planning.stopping import assert_same, count_writes
from tests.support import KEY, by_precision

DATA = Path(__file__).parents[1] / "data"
START = {"position": 0, "budget": 1}
FAMILY = rr.Polynomial(1, homogeneous=True)
SIM = drift()


def weights(plan):
    return np.stack([fit.model.coefficients for fit in plan.fits])


@pytest.fixture(scope="module")
def plan():
    return rr.plan(KEY, SIM, FAMILY)


def test_a_printed_plan_shows_each_level(plan):
    headline, titles, *rows, closing = (line.split() for line in str(plan).splitlines())
    assert " ".join(closing) == "The policy earns 4 +- 0, and its Q predicts 4."
    assert " ".join(headline) == "Plan, ok: 24 labels, 60 simulator steps"
    assert titles == ["level", "status", "residual", "labels", "steps", "argmax"]
    assert [row[:2] + row[3:] for row in rows] == [
        [str(h), "EXACT", "6", str(6 * (4 - h)), "exact"] for h in range(4)
    ]


def test_a_long_plan_prints_a_few_lines_and_too_few_samples_are_named(plan):
    fields = "status", "exact_argmax", "finite_rewards", "level_queries", "level_steps"
    long = {name: np.tile(getattr(plan, name), 50) for name in fields}
    text = str(dataclasses.replace(plan, fits=plan.fits * 50, **long))
    assert "200 EXACT" in text and text.count("\n") < 10
    few = tuple(dataclasses.replace(it, queries=np.int32(2)) for it in plan.fits)
    with pytest.raises(rr.RecoveryError, match="2 samples are too few for the 3 parameters"):
        dataclasses.replace(plan, fits=few, status=plan.status + 4).check()


@pytest.mark.key
def test_a_saved_plan_comes_back_whole(plan, tmp_path):
    rr.save(tmp_path / "plan", plan)
    loaded = rr.load(tmp_path / "plan", simulator=SIM)
    assert_same(loaded, plan)
    assert str(loaded) == str(plan)
    assert float(rr.evaluate(KEY, SIM, loaded.policy).mean) == pytest.approx(
        OPTIMUM, rel=by_precision(1e-6, 1e-5)
    )


def test_each_objection_keeps_its_number_and_has_its_own_message(plan):
    names = ["NONE", "POLICY_ACTION", "OTHER_ACTION", "TOTAL_RETURN", "BETTER_SEQUENCE"]
    assert [Objection[name] for name in names] == list(range(5))
    causes = "states that the policy reaches", "another action", "errors add up", "earns more"
    for number, cause in enumerate(causes, 1):
        status, objections = np.int32([[rr.Status.MISFIT, 0, 0, 0], [number, 0, 0, 0]])
        with pytest.raises(rr.RecoveryError, match=f"Level 0 is MISFIT: .*{cause}"):
            dataclasses.replace(plan, status=status, objections=objections).check()


def test_a_batch_of_plans_can_be_saved(plan, tmp_path):
    batch = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), plan)
    rr.save(tmp_path / "plans", {"plans": batch})
    loaded = rr.load(tmp_path / "plans", simulator=SIM)["plans"]
    assert str(loaded) == "Batch of 2 plans, 2 ok. Levels: 8 EXACT"
    np.testing.assert_allclose(jax.vmap(lambda it: it.q(0, START, [1]))(loaded), [OPTIMUM] * 2)


@pytest.mark.parametrize(
    ("sim", "message"),
    [
        (None, r"load\(path, simulator=sim\)"),
        ("drift", "simulator must be a Simulator"),
        (drift(features=None, dim=None), "needs the simulator's features"),
        (drift(horizon=5), "horizon and dim, 4 and 3"),
        (drift(actions=rr.Box(-1, 2)), "the plan's actions"),
        (drift(features=lambda *arguments: features(*arguments)[::-1]), "the plan's features"),
    ],
)
def test_a_plan_is_not_loaded_onto_another_simulator(sim, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rr.load(DATA / "plan_1.safetensors", simulator=sim)


def test_a_version_2_plan_always_opens():
    loaded = rr.load(DATA / "plan_2.safetensors", simulator=SIM)
    found = [loaded.q(0, START, [1]), loaded.value.mean, loaded.predicted]
    assert loaded.ok and found == pytest.approx([OPTIMUM] * 3)


def test_version_1_plans_and_checkpoints_still_open(plan, tmp_path):
    loaded = rr.load(DATA / "plan_1.safetensors", simulator=SIM)
    assert float(loaded.q(0, START, [1])) == pytest.approx(OPTIMUM)
    assert loaded.ok and loaded.check_steps == 0 and "earns" not in str(loaded)
    both = jax.tree.map(lambda *leaves: jnp.stack(leaves), loaded, plan)
    np.testing.assert_allclose([both.value.mean, both.predicted], [[np.nan, OPTIMUM]] * 2)
    path = shutil.copy(DATA / "checkpoint_1.safetensors", tmp_path)
    np.testing.assert_allclose(
        weights(rr.plan(KEY, SIM, FAMILY, checkpoint=path)), WEIGHTS, atol=1e-12
    )


def test_a_stopped_run_resumes_to_the_same_plan(plan, tmp_path, monkeypatch, capsys):
    count_writes(monkeypatch, stop_after=3)
    with pytest.raises(KeyboardInterrupt):
        rr.plan(KEY, SIM, FAMILY, checkpoint=tmp_path / "run")
    levels = count_writes(monkeypatch)
    assert_same(rr.plan(KEY, SIM, FAMILY, checkpoint=tmp_path / "run", progress=True), plan)
    assert levels == [2, 3, 4]
    assert "4/4" in capsys.readouterr().err


def test_a_stopped_online_run_resumes(tmp_path, monkeypatch):
    def run(**options):
        return rr.plan_online(KEY, SIM, FAMILY, explore_prefix=True, **options)

    count_writes(monkeypatch, stop_after=2)
    with pytest.raises(KeyboardInterrupt):
        run(checkpoint=tmp_path / "run")
    count_writes(monkeypatch)
    assert_same(run(checkpoint=tmp_path / "run"), run())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key": jax.random.key(1)}, "other settings: key"),
        ({"samples": 7}, "other settings: samples"),
        ({"labels": "backup"}, "other settings: labels"),
        ({"family": rr.Polynomial(1)}, "other settings: family"),
        ({"epsilon": 0.1}, "other settings: target"),
        (
            {"sim": dataclasses.replace(SIM, step=Partial(scaled_step, 1 + 1e-9))},
            "another simulator",
        ),
    ],
)
def test_another_runs_checkpoint_is_refused_and_kept(changes, message, tmp_path):
    path = Path(shutil.copy(DATA / "checkpoint_1.safetensors", tmp_path))
    before = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        rr.plan(**{"key": KEY, "sim": SIM, "family": FAMILY, **changes}, checkpoint=path)
    assert path.read_bytes() == before


def test_a_checkpoint_knows_its_discount(tmp_path, monkeypatch):
    count_writes(monkeypatch, stop_after=1)
    with pytest.raises(KeyboardInterrupt):
        rr.plan(KEY, drift(discount=0.5), FAMILY, checkpoint=tmp_path / "run")
    with pytest.raises(ValueError, match=r"discount was 0\.5"):
        rr.plan(KEY, SIM, FAMILY, checkpoint=tmp_path / "run")


def test_a_file_that_is_no_checkpoint_is_kept(tmp_path):
    (tmp_path / "notes").write_text("precious")
    rr.save(tmp_path / "family", FAMILY)
    for name in ("notes", "family"):
        with pytest.raises(ValueError, match="left as it was"):
            rr.plan(KEY, SIM, FAMILY, checkpoint=tmp_path / name)
    assert (tmp_path / "notes").read_text() == "precious"
    with pytest.raises(FileNotFoundError, match="does not exist"):
        rr.plan(KEY, SIM, FAMILY, checkpoint=tmp_path / "missing" / "run")
    with pytest.raises(TypeError, match="checkpoint is driven from the host"):
        jax.jit(lambda key: rr.plan(key, SIM, FAMILY, checkpoint=tmp_path / "run"))(KEY)


def test_plans_of_different_simulators_share_a_file(plan, tmp_path):
    wider = drift(actions=rr.Box(-1, 2))
    plans = {"first": plan, "others": [0.5, rr.plan(KEY, wider, FAMILY)]}
    rr.save(tmp_path / "plans", plans)
    loaded = rr.load(tmp_path / "plans", simulator={"first": SIM, "others": [None, wider]})
    assert_same(loaded["first"], plan)
    assert_same(loaded["others"][1], plans["others"][1])
    with pytest.raises(ValueError, match="of the same form"):
        rr.load(tmp_path / "plans", simulator={"first": SIM})
