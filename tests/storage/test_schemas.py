"""What is saved of each kind of policy is what the manual says."""

import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
import safetensors

import jaxrl_recover as rr
from jaxrl_recover.solving.pathwise.networks import Actor, Scaling, Weights
from jaxrl_recover.solving.pathwise.policy import ActorPolicy, Critic
from tests.storage.released_2 import DATA, KEY, walk

MANUAL = (Path(__file__).parents[2] / "docs" / "saving.md").read_text()


def names_in(node):
    """Those of a policy's fields and of their parts. The action sets are public classes."""
    parts = node.get("fields", node.get("dict", {})) if isinstance(node, dict) else {}
    return set(parts).union(*(names_in(it) for name, it in parts.items() if name != "actions"))


def untrained_actor(reader):
    one = jnp.ones(1)
    weights, scaling = Weights(*[one] * 5), Scaling(one, one)
    parts = Actor(weights, one, scaling, scaling), Critic(weights, one, one, scaling, one)
    return ActorPolicy(reader, rr.Box(0, 1), 2, *parts)


@pytest.mark.slow
def test_the_manual_names_every_saved_field_and_a_stack_of_tables_survives(tmp_path):
    table = rr.solve(KEY, walk(2.0), method=rr.Tabular()).policy
    others = (rr.load(DATA / f"{it}.safetensors")["result"].policy for it in ("stacked", "logged"))
    others = [*others, untrained_actor(table.reader)]
    rr.save(tmp_path / "file", [jax.tree.map(lambda it: jnp.stack([it, it]), table), *others])
    with safetensors.safe_open(tmp_path / "file", "numpy") as file:
        policies = json.loads(file.metadata()["tree"])["list"]
    documented = set(re.findall(r"`([\w.]+)`", MANUAL[MANUAL.index("A policy has") :]))
    for policy in policies:
        assert {policy["class"], *names_in(policy)} <= documented
    assert jax.vmap(lambda it: it(0, 0))(rr.load(tmp_path / "file")[0]).tolist() == [1, 1]
