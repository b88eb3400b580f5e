"""A sweep on four CPU devices, as a program: `python -m tests.sweeping.spread FOLDER`."""

import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import jaxrl_recover as rr
from jaxrl_recover.sweeping import program

SHARED = np.linspace(0, 1, 5)


def draw(key, number):
    value = jax.nn.relu(SHARED + number) + jax.random.uniform(key)
    return {"ok": number >= 0, "value": value}


def run(**options):
    return rr.sweep(jax.random.key(0), draw, np.arange(23.0), **options)["value"]


def main(folder):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    spy = mock.patch.object(program, "solve_chunk", wraps=program.solve_chunk)
    with jax.enable_x64(True), spy as solve:
        values = np.asarray(run(chunk=2, checkpoint=folder / "run"))
    used = {call.args[2][0].device.id for call in solve.call_args_list}
    rr.save(folder / "found", {"values": values, "devices": sorted(used)})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
