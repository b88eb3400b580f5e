"""The papers' planners: sampling, labels, the greedy policy, and the checks of a finished plan."""
