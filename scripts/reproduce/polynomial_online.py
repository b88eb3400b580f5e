"""Table 1, column 2: online, a rank-k polynomial needs O(dk) episodes and not O(d^p)."""

import dataclasses

from scripts.reproduce.polynomial_columns import QUICK, PolynomialSizes, compare
from scripts.reproduce.study import Study, command


def polynomial_online(study: Study, sizes: PolynomialSizes) -> None:
    compare(study, sizes, "Polynomials online (Algorithm 5)", labels=None)


main = command(polynomial_online, dataclasses.replace(QUICK, lifted_dims_2=()))

if __name__ == "__main__":
    main()
