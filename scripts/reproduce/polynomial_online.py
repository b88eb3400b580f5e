"""Table 1, column 2: online, a rank-k polynomial needs O(dk) episodes and not O(d^p)."""

from scripts.reproduce.polynomial_columns import compare
from scripts.reproduce.study import Study, run


def polynomial_online(study: Study) -> None:
    compare(study, "Polynomials online (Algorithm 5)", labels=None)


if __name__ == "__main__":
    run(polynomial_online)
