"""Table 1, column 1: with a simulator, a rank-k polynomial needs O(dk) labels and not O(d^p)."""

from scripts.reproduce.polynomial_columns import compare
from scripts.reproduce.study import Study, run


def polynomial_simulator(study: Study) -> None:
    compare(study, "Polynomials with a simulator (Algorithm 4)", labels="backup")


if __name__ == "__main__":
    run(polynomial_simulator)
