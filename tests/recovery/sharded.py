"""Recovery on four CPU devices, as a program: `python -m tests.recovery.sharded FOLDER`.

With `ADDRESS RANK` as well, it is one of two processes that have two devices each.
"""

import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np
from jax.sharding import AxisType

import jaxrl_recover as rr

COUNT, DIM = 4 * 523, 7


def problems():
    from tests.support import Linear, gaussian, samples

    _, x, y = samples(0, DIM, 2, COUNT)
    noisy_labels = x @ np.arange(DIM) + 0.1 * gaussian(1, COUNT)
    return {
        "exact": (partial(rr.recover, family=rr.TwoLayer(2)), x, y),
        "noisy": (partial(rr.recover, family=Linear(), noisy=True), x, noisy_labels),
    }


def summary(fit, x):
    return {"status": fit.status, "predictions": fit.model(x), "stderr": fit.stderr(x)}


def shard(array, axis_type):
    """From this process's rows alone."""
    mesh = jax.make_mesh((4,), ("rows",), axis_types=(axis_type,))
    rows = np.split(array, jax.process_count())[jax.process_index()]
    return jax.make_array_from_process_local_data(jax.NamedSharding(mesh, jax.P("rows")), rows)


def in_two_processes(key):
    found = {}
    for name, axis_type in ("exact", AxisType.Auto), ("noisy", AxisType.Explicit):
        recover, x, y = problems()[name]
        fit = recover(key, x=shard(x, axis_type), y=shard(y, axis_type))
        found[name] = summary(jax.device_get(fit), x)
    x[-1, 0] = np.nan
    try:
        recover(key, x=shard(x, axis_type), y=shard(y, axis_type))
    except ValueError as error:
        found["refusal"] = str(error)
    return found


def in_one_process(key):
    found = {}
    for name, axis_type in ("exact", AxisType.Explicit), ("noisy", AxisType.Auto):
        recover, x, y = problems()[name]
        rows = {"x": shard(x, axis_type), "y": shard(y, axis_type)}
        program = jax.jit(recover).lower(key, **rows).compile()
        found[name] = {**summary(jax.device_get(program(key, **rows)), x), "hlo": program.as_text()}
    recover, x, _ = problems()["noisy"]
    rows, y = shard(x, AxisType.Explicit), x @ np.arange(DIM)
    with jax.set_mesh(rows.sharding.mesh):
        start = recover.keywords["family"].init(key, x, y)
        fit = recover(key, x=rows, y=y, noisy=False, start=start)
        found["chosen mesh"] = summary(fit, rows)
    return found


def main(folder, address=None, rank="0"):
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4 if address is None else 2)
    if address is not None:
        jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    run = in_one_process if address is None else in_two_processes
    rr.save(Path(folder) / f"{rank}.safetensors", run(jax.random.key(0)))


if __name__ == "__main__":
    main(*sys.argv[1:])
