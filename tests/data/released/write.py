"""How the files here were made. It needs version 0.1.0 (commit f870dad) first on the path."""

import contextlib
from unittest import mock

import jax

import jaxrl_recover as rr
from tests.test_released_files import DATA, FITS, FRESH, KEY, NOISE, X, run, sweep


@contextlib.contextmanager
def interrupted(cls, method, calls):
    original = getattr(cls, method)

    def stop(*arguments):
        original(*arguments)
        if spy.call_count == calls:
            raise KeyboardInterrupt

    with (
        mock.patch.object(cls, method, autospec=True, side_effect=stop) as spy,
        contextlib.suppress(KeyboardInterrupt),
    ):
        yield


def fit_record(name):
    family, truth, _ = FITS[name]
    noisy = name == "noisy"
    with jax.disable_jit(name == "low_rank"):  # Compiled, its `eigh` failed on jaxlib 0.10.2.
        fit = rr.recover(KEY, family, X, truth(X) + noisy * NOISE, noisy=noisy)
    return {
        "family": family,
        "fit": fit,
        "status": rr.Status(int(fit.status)).name,
        "ok": bool(fit.ok),
        "predictions": fit.model(FRESH[:8]),
        "stderr": fit.stderr(FRESH[:8]) if noisy else None,
    }


def write_plan(name):
    planner, sim, _ = run(name)
    with interrupted(rr.planning.checkpoint.Checkpoint, "write", 1 + sim.horizon // 2):
        planner(checkpoint=DATA / f"checkpoint_{name}.safetensors")
    plan, start = planner(), sim.reset(KEY)
    record = {"plan": plan, "queries": int(plan.queries), "steps": int(plan.steps)}
    record["q"] = float(plan.q(0, start, plan.policy(0, start)))
    rr.save(DATA / f"plan_{name}.safetensors", record)


if __name__ == "__main__":
    assert rr.storage.FORMAT_VERSION == 1 and not list(DATA.glob("*.safetensors"))
    jax.config.update("jax_enable_x64", True)
    for name in ("linear", "online", "epsilon", "network"):
        write_plan(name)
    for name in ("own", "polynomial", "two_layer"):
        with interrupted(rr.batches.ledger.Ledger, "record", 2):
            sweep(name, checkpoint=DATA / f"sweep_{name}.safetensors")
    rr.save(DATA / "fits.safetensors", {name: fit_record(name) for name in FITS})
