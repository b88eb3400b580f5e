"""One of two processes that share sweeps, as a program that takes FOLDER ADDRESS RANK."""

import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import jaxrl_recover as rr
from jaxrl_recover.solving.search import Search
from jaxrl_recover.sweeping import program
from tests.sweeping.spread import run


def main(folder, address, rank):
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    from tests.storage.released_2 import GOALS, KEY, walk  # Its key would have started JAX.

    def solve(key, goal):
        return rr.solve(key, walk(goal))

    folder, found = Path(folder), {}
    with mock.patch.object(program, "solve_chunk", wraps=program.solve_chunk) as chunks:
        found["values"] = run(devices=jax.devices(), checkpoint=folder / "run")
    found["solved"] = sorted(int(call.args[2][1][0]) for call in chunks.call_args_list)
    with mock.patch.object(Search, "run", autospec=True, side_effect=Search.run) as searches:
        results = rr.sweep(KEY, solve, GOALS, devices=jax.devices())
    found["searches"], found["returns"] = searches.call_count, results.value.mean
    found["actions"] = jax.vmap(lambda it: it.policy(0, 0))(results)
    try:
        rr.sweep(KEY, solve, np.add(GOALS, int(rank)), devices=jax.devices())
    except ValueError as error:
        found["refusal"] = str(error)
    rr.save(folder / f"{rank}.safetensors", found)


if __name__ == "__main__":
    main(*sys.argv[1:])
