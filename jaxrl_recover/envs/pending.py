"""The polynomial families, looked up when a problem is built."""

from typing import Any


def _family(name: str) -> Any:
    def build(*args: Any, **kwargs: Any) -> Any:
        import jaxrl_recover

        return getattr(jaxrl_recover, name, lambda *_, **__: None)(*args, **kwargs)

    return build


LowRank, Polynomial, Ridge = map(_family, ("LowRank", "Polynomial", "Ridge"))
