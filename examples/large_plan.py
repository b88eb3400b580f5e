"""Plan optimally in 1,000 dimensions, from little more than one label for each parameter."""

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxrl_recover as rr

jax.config.update("jax_enable_x64", True)
DIM, WIDTH, HORIZON = 1000, 3, 6
problem_key, plan_key, test_key = jax.random.split(jax.random.key(0), 3)

# Reward now trades against a budget for later, and each level's Q is a ReLU network.
problem = rr.envs.budget_mdp(problem_key, DIM, WIDTH, HORIZON)
sim = problem.simulator
plan = rr.plan(plan_key, sim, rr.TwoLayer(WIDTH), design="chosen")
plan.check()
print(plan)
print(f"The plan earns {plan.value.mean:.10f}, and the optimum is {problem.optimal_return:.10f}.")
assert abs(plan.value.mean - problem.optimal_return) < 1e-8
assert plan.level_queries.max() < 1.3 * DIM * WIDTH

figure, (earned, values) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
for name, policy, style in (
    ("Planned", plan.policy, "C0o-"),
    ("Optimal", problem.optimal_policy, "k--"),
    ("Myopic", problem.myopic_policy, "C1o-"),
):
    rewards = rr.simulate(test_key, sim, policy, episodes=1).rewards[0]
    earned.plot(np.cumsum(rewards), style, label=name)
earned.set(title="The plan invests first", xlabel="Level", ylabel="Reward so far")
earned.legend()

states, actions = jax.vmap(sim.locate, (None, 0))(0, jax.random.normal(test_key, (300, DIM)))
truth, recovered = jax.vmap(problem.q, (None, 0, 0))(0, states, actions), plan.q(0, states, actions)
worst = abs(recovered - truth).max()
assert worst < 1e-8
values.plot(truth, recovered, ".")
values.set(title=f"Q on fresh states, within {worst:.0e}", xlabel="True", ylabel="Recovered")
figure.savefig("large_plan.png")
