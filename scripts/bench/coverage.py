"""The former home of these names."""

from scripts.bench.accuracy import INPUTS as INPUTS
from scripts.bench.accuracy import trial as trial
