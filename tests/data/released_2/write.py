"""How the files here were made. It needs the package of commit 592b1bd first on the path."""

import shutil
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import jaxrl_recover as rr
from jaxrl_recover.solving.contest import Contest
from jaxrl_recover.storage.checkpoint import Checkpoint
from jaxrl_recover.sweeping.ledger import Ledger
from tests.data.released.write import interrupted
from tests.storage import released_2 as calls
from tests.storage.released_2 import DATA, GOALS, KEY, OPTIONS
from tests.test_released_files import run, sweep


def write_solve(name, scratch):
    """The result, and the checkpoint as it stood in the middle of the second pass."""
    make, states, _ = calls.PROBLEMS[name]
    sim, bests = make(), []
    write, one_pass = Checkpoint.write, Contest._one_pass

    def copying(store, position, work, if_due=False):
        write(store, position, work)
        if (len(position.values), position.done) == (1, 2):
            shutil.copy(scratch, DATA / f"checkpoint_{name}.safetensors")
        if (name, len(position.values), position.done) == ("table", 0, 2):
            shutil.copy(scratch, DATA / "checkpoint_first_pass.safetensors")

    def noting(contest, key, best, levels):
        bests.append(best.policy)
        return one_pass(contest, key, best, levels)

    with (
        mock.patch.object(Checkpoint, "write", copying),
        mock.patch.object(Contest, "_one_pass", noting),
    ):
        budget = OPTIONS["budget"] * (1 if isinstance(sim.actions, rr.Finite) else 4)
        result = rr.solve(KEY, sim, **OPTIONS | {"budget": budget}, checkpoint=scratch)
    view = result.policy.view
    saved = {"result": result, "behaviour": calls.record(result.policy, sim, states)}
    saved["checkpoint's behaviour"] = calls.record(bests[1].finished(sim), sim, states)
    names = "plain", "angles", "ranked", "ranks", "labelled", "listed"
    saved["view"] = {it: getattr(view, it) for it in names}
    rr.save(DATA / f"solve_{name}.safetensors", saved)
    print(name, saved["view"], result.pass_values, result.policy.blend, flush=True)
    return result


def write_logged():
    rng = np.random.default_rng(0)
    places, pushes = np.round(rng.uniform(-3, 3, 400), 1), rng.integers(-1, 2, 400)
    after = np.clip(places + pushes, -3, 3)
    log = places, pushes, -abs(after), after, np.zeros(400, bool)
    result = rr.solve_logged(KEY, *log, discount=0.5, width=6)
    saved = {"result": result, "behaviour": calls.record_logged(result.policy)}
    rr.save(DATA / "logged.safetensors", saved)


def write_sweeps():
    for name, function in (("solve", calls.solve_walk), ("summaries", calls.summarise_walk)):
        with interrupted(Ledger, "record", 2):
            rr.sweep(KEY, function, GOALS, checkpoint=DATA / f"sweep_{name}.safetensors")
    results = rr.sweep(KEY, calls.solve_walk, GOALS)
    saved = {"result": results, "behaviour": calls.record_stack(results.policy)}
    rr.save(DATA / "stacked.safetensors", saved)
    with interrupted(Ledger, "record", 2):
        sweep("polynomial", checkpoint=DATA / "sweep_polynomial.safetensors")


if __name__ == "__main__":
    assert rr.storage.files.FORMAT_VERSION == 2
    with tempfile.TemporaryDirectory() as folder:
        for name, (*_, x64) in calls.PROBLEMS.items():
            jax.config.update("jax_enable_x64", x64)
            write_solve(name, Path(folder) / name)
    jax.config.update("jax_enable_x64", True)
    write_logged()
    write_sweeps()
    certificate = rr.certify(KEY, calls.walk(2.0), lambda h, place: 0, budget=OPTIONS["budget"])
    rr.save(DATA / "certificate.safetensors", {"result": certificate, "text": repr(certificate)})
    planner, sim, _ = run("linear")
    with interrupted(Checkpoint, "write", 1 + sim.horizon // 2):
        planner(checkpoint=DATA / "checkpoint_linear.safetensors")
