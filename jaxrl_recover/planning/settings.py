"""The choices that fix a planning run, checked and made hashable."""

from typing import Any, NamedTuple

from jaxrl_recover.inputs import as_count, as_dtype
from jaxrl_recover.numerics.arrays import cast_floats
from jaxrl_recover.planning.policy import Families, schedule_families
from jaxrl_recover.planning.simulator import Simulator, find_signature
from jaxrl_recover.recovery.family import Family, check_family

# A level's steps are counted in int32, over rounds that at least double.
MAX_LEVEL_STEPS = 2**30


class Settings(NamedTuple):
    families: Families  # The distinct ones.
    schedule: tuple[int, ...]  # Each level's index into them.
    samples: tuple[int, ...]  # For each family. With chosen queries, the most that it may use.
    dtype: Any
    method: str = "auto"
    labels: str = "rollout"
    prefix: str | None = None  # Online, how a level is reached: "fixed" or "random" actions.
    design: str = "random"
    search_rounds: int | None = None

    def with_samples(self, count: int) -> "Settings":
        return self._replace(samples=(count,) * len(self.families))

    @property
    def max_samples(self) -> int:
        return MAX_LEVEL_STEPS // (1 if self.labels == "backup" else len(self.schedule))


def make_settings(
    sim: Simulator,
    family: Any,
    samples: int | None,
    dtype: Any,
    search_rounds: int | None = None,
    **options: Any,
) -> tuple[Simulator, Settings]:
    """The simulator in the working float type, and the settings."""
    if dtype is not None:
        dtype = as_dtype(dtype)
        sim = cast_floats(sim, dtype)
    dtype = find_signature(sim, dtype or as_dtype(None)).dtype
    listed = isinstance(family, list | tuple) and not hasattr(family, "dimension")
    by_level = list(family) if listed else [family] * sim.horizon
    if len(by_level) != sim.horizon:
        raise ValueError(f"family must list one entry a level, {sim.horizon}, got {len(by_level)}")
    for entry in by_level:
        check_family(entry)
    rounds = None if search_rounds is None else as_count("search_rounds", search_rounds)
    settings = Settings(*schedule_families(by_level), (), dtype, search_rounds=rounds, **options)
    if samples is None and settings.design == "chosen":
        settings = settings.with_samples(settings.max_samples)
    elif samples is None:
        counts = tuple(_default_samples(it, sim, settings.method) for it in settings.families)
        settings = settings._replace(samples=counts)
    else:
        settings = settings.with_samples(as_count("samples", samples))
    if max(settings.samples) > settings.max_samples:
        raise ValueError(
            f"samples must be at most {settings.max_samples:,}, which makes 2^30 steps a level; "
            f"got {max(settings.samples):,}"
        )
    return sim, settings


def _default_samples(family: Family, sim: Simulator, method: str) -> int:
    parameters = family.dimension(sim.dim)
    count = 6 * parameters + 200
    if hasattr(family, "default_samples"):
        count = family.default_samples(sim.dim, **({} if method == "auto" else {"method": method}))
    return max(count, 100 * parameters + 20_000) if sim.stochastic else count
