"""Table 1, column 1: with a simulator, a rank-k polynomial needs O(dk) labels and not O(d^p)."""

from scripts.reproduce.polynomial_columns import QUICK, PolynomialSizes, compare
from scripts.reproduce.study import Study, command


def polynomial_simulator(study: Study, sizes: PolynomialSizes) -> None:
    compare(study, sizes, "Polynomials with a simulator (Algorithm 4)", labels="backup")


main = command(polynomial_simulator, QUICK)

if __name__ == "__main__":
    main()
