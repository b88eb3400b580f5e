"""How many independent parameters a sum of powers of linear forms has."""

import math

# Alexander and Hirschowitz: above degree 2, only these (d, degree, terms) fall short, by one.
_DEFECTIVE = {(3, 4, 5), (4, 4, 9), (5, 4, 14), (5, 3, 7)}


def power_sum_dimension(d: int, degree: int, terms: int) -> int:
    if degree == 2:
        rank = min(terms, d)
        return rank * d - math.comb(rank, 2)
    return min(terms * d, math.comb(d + degree - 1, degree)) - ((d, degree, terms) in _DEFECTIVE)
