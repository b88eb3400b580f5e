"""The former home of the names in `harness` and `teachers`."""

from scripts.bench.harness import FIRST_SEED as FIRST_SEED
from scripts.bench.harness import compilations as compilations
from scripts.bench.harness import machine
from scripts.bench.harness import print_header as print_header
from scripts.bench.harness import print_row as print_row
from scripts.bench.harness import share as share
from scripts.bench.harness import timed as timed
from scripts.bench.teachers import EXACT_WEIGHT_ERROR as EXACT_WEIGHT_ERROR
from scripts.bench.teachers import WRONG_ABOVE as WRONG_ABOVE
from scripts.bench.teachers import sample_teacher as sample_teacher


def print_setting(*packages: str) -> None:
    print(machine(*packages))
