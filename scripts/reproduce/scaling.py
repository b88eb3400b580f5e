"""The labels that reach a target, and the power law that they follow."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullLocator
from scipy import stats

from scripts.reproduce.study import Study
from scripts.reproduce.verdicts import PowerLaw, short

# A method that is either exact or wrong has no slope to interpolate on, so errors count this far.
_ERROR_RANGE = 4
# A search that fails at its limit looks lower by this factor, down to this share of the limit.
_STRIDE, _LOWEST = 4, 1 / 64
_MARKERS = "os^xDv+*"


class Estimate(NamedTuple):
    """A value, and a range that shows its spread. All are infinite if it was out of reach."""

    value: float = math.inf
    low: float = math.inf
    high: float = math.inf


def quartiles(values: Sequence[float]) -> Estimate:
    return Estimate(np.median(values), *np.quantile(values, [0.25, 0.75], method="nearest"))


def crossing(errors: dict[int, float], target: float) -> Estimate:
    """Where the error, known at some numbers of labels, last falls through `target`.

    The range is the two numbers on either side. With none on one side, it is out of reach.
    """
    counts = sorted(errors)
    failed = [count for count in counts if not errors[count] <= target]
    if not failed or failed[-1] == counts[-1]:
        return Estimate()
    low, high = failed[-1], counts[counts.index(failed[-1]) + 1]
    excess = np.nan_to_num(np.array([errors[low], errors[high]]) / target, nan=np.inf)
    above, below = np.log(np.clip(excess, 1 / _ERROR_RANGE, _ERROR_RANGE))
    return Estimate(low * (high / low) ** (above / (above - below)), low, high)


def explore(
    error_at: Callable[[int], float], target: float, guess: float, ratio: float, limit: int
) -> dict[int, float]:
    """Return the errors on a walk from `guess`, by the factor `ratio`, until they cross `target`.

    An error need not fall as labels grow, so a walk that fails up to `limit` then looks lower.
    """
    errors, count = {}, min(guess, limit)
    while 2 <= count <= limit and math.isinf(crossing(errors, target).value):
        errors[round(count)] = error = error_at(round(count))
        count = count / ratio if error <= target else count * ratio
    if count > limit and not any(error <= target for error in errors.values()):
        while (count := min(errors) // _STRIDE) >= max(2, _LOWEST * limit):
            errors[count] = error_at(count)
    return errors


def search(
    error_at: Callable[[int], float], target: float, guess: float, ratio: float, limit: int
) -> Estimate:
    """Return the labels from which the errors that `explore` finds stay within `target`."""
    return crossing(explore(error_at, target, guess, ratio, limit), target)


def first_lasting(successes: Sequence[bool]) -> int | None:
    """Return the index from which all are true, or None if the last is false."""
    return next((at for at in range(len(successes)) if all(successes[at:])), None)


def fit_power_law(xs: Sequence[float], estimates: Sequence[Estimate]) -> PowerLaw:
    points = [(x, it.value) for x, it in zip(xs, estimates, strict=True) if np.isfinite(it.value)]
    sizes, missed = tuple(x for x, _ in points), len(xs) - len(points)
    if len(points) < 2:
        return PowerLaw(math.nan, math.nan, sizes, missed)
    line = stats.linregress(*np.log(points).T)
    return PowerLaw(line.slope, np.nan_to_num(line.stderr), sizes, missed)


def draw(
    axes: Axes, xs: Sequence[float], estimates: Sequence[Estimate], name: str, **style: Any
) -> None:
    """One series on logarithmic axes, without its points that were out of reach."""
    table = np.array(estimates, float)
    value, low, high = np.where(np.isfinite(table), table, np.nan).T
    bars = np.abs([value - low, high - value])
    # Hollow markers of different shapes show where two series coincide.
    marker = _MARKERS[len(axes.containers)]
    axes.errorbar(xs, value, bars, marker=marker, fillstyle="none", capsize=2, label=name, **style)
    axes.set(xscale="log", yscale="log")
    ticks = sorted({x for series in axes.containers for x in series[0].get_xdata()})
    axes.set_xticks(ticks, [*map(short, ticks)])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter("{x:,g}")
    bottom, top = axes.get_ylim()  # Over many decades, asking for the threes gives no ticks at all.
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 3) if top < 1e4 * bottom else (1,)))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.legend(fontsize=8, loc="upper center", bbox_to_anchor=(0.5, -0.18), frameon=False)


def show_power_law(
    study: Study,
    axes: Axes,
    xs: Sequence[float],
    estimates: Sequence[Estimate],
    name: str,
    erratic: float | None = None,
    **style: Any,
) -> PowerLaw:
    """Fit a series, draw it with its exponent, and record both under the panel's title."""
    law = fit_power_law(xs, estimates)._replace(erratic=erratic)
    note = str(law).lower() if math.isnan(law.exponent) else f"slope {law.exponent:.2f}"
    draw(axes, xs, estimates, f"{name}: {note}".replace("`", ""), **style)
    series = {"x": list(xs), "value, low, high": estimates, **law._asdict()}
    study.numbers.setdefault(axes.get_title(), {})[name] = series
    return law
