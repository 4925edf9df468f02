"""The `skdd` command, with a module for each subcommand.

Each has `HELP`, `add_arguments` and `run`. It imports NumPy, pandas and the rest of skdd inside its functions, so that
`--help` answers at once.
"""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from skdd._cli import demo, evaluate, fit, paper, predict, report
from skdd._utils.processes import limit_spin_count, run_as_process


def run_command() -> NoReturn:
    """Run the command line of this process, and exit."""
    run_as_process(main)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand that `argv` names, and return the exit status."""
    limit_spin_count()
    parser = argparse.ArgumentParser(prog="skdd", description="Transfer learning seen through double descent.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    commands = {"demo": demo, "fit": fit, "evaluate": evaluate, "predict": predict, "report": report, "paper": paper}
    for name, command in commands.items():
        subparser = subparsers.add_parser(name, help=command.HELP)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    arguments = parser.parse_args(argv)

    from skdd._cli.output import guard_standard_streams

    with guard_standard_streams():
        try:
            arguments.run(arguments)
        except (ValueError, OSError, ImportError) as error:
            print(f"skdd: {error}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            print("skdd: interrupted", file=sys.stderr)
            return 130
    return 0
