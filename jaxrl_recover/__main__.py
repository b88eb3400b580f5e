"""The command line: `python -m jaxrl_recover demo`, and `demo-solve`."""

import sys

import tyro

from jaxrl_recover._jax import keep_programs_on_disk
from jaxrl_recover.demo import demo, demo_solve


def main() -> int:
    keep_programs_on_disk()
    try:
        succeeded = tyro.extras.subcommand_cli_from_dict(
            {"demo": demo, "demo-solve": demo_solve}, prog="python -m jaxrl_recover"
        )
    except ValueError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
