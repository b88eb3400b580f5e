"""How a solve or a fit went."""

from typing import TYPE_CHECKING

import numpy as np

from jaxrl_recover.plot.axes import axes_or_new
from jaxrl_recover.recovery.fit import Fit
from jaxrl_recover.solving.result import Certificate

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def progress(result: Certificate, ax: "Axes | None" = None) -> "Axes":
    """Draw the return after each iteration, and then the value and the bound at each test.

    Examples:
        >>> shop = rr.envs.lost_sales(demand=1, horizon=4, largest_order=2, start=1)
        >>> result = rr.solve(key, shop.simulator, budget=3_000_000)
        >>> rr.plot.progress(result).has_data()
        True
    """
    if not isinstance(result, Certificate):
        raise TypeError(f"result must be one of solve or certify, got {type(result).__name__}")
    passes, looks = np.asarray(getattr(result, "pass_values", ())), np.asarray(result.looks)
    ax, labels = axes_or_new(ax), [f"pass {index + 1}" for index in range(len(passes))]
    labels += [f"look {index + 1}" for index in range(len(looks))] or ["final"]
    places = np.arange(len(passes), len(labels))
    if len(passes):
        ax.plot(passes, "o:", color="0.55", label="Return, on the episodes that chose")
    values = looks[:, 1] if len(looks) else [float(result.value.mean)]
    ax.plot(places, values, "o-", color="C0", label="Value")
    ax.errorbar(places[-1], values[-1], 2 * float(result.value.stderr), color="C0", capsize=4)
    if len(looks):
        ax.plot(places, looks[:, 2], "v-", color="C1", label="Bound on the optimum")
        ax.fill_between(places, values, looks[:, 2], color="C1", alpha=0.15)
    ax.set_xticks(range(len(labels)), labels, rotation=45, ha="right")
    ax.set_ylabel("Return")
    ax.legend()
    return ax


def history(fit: Fit, ax: "Axes | None" = None) -> "Axes":
    """Draw the residual after each step of a fit, in one colour for each stage.

    Examples:
        >>> x = jax.random.normal(key, (80, 4))
        >>> rr.plot.history(rr.recover(key, rr.Polynomial(2), x, x[:, 0] * x[:, 1])).get_yscale()
        'log'
    """
    if not isinstance(fit, Fit) or fit.history is None:
        raise TypeError("fit must be one of recover or select, which keep a history")
    ax, done = axes_or_new(ax), 0
    for stage in fit.history:
        steps, residuals = fit.history[stage]
        colour = f"C{fit.history.stages.index(stage)}"
        ax.plot(done + steps, residuals, ".-", color=colour, label=stage)
        done += steps[-1] + 1
    ax.set(xlabel="Step", ylabel="Relative residual", yscale="log")
    if done:
        ax.legend()
    return ax
