"""The `varattn` command."""

import argparse
import sys
from collections.abc import Sequence

from varattn.cli import bench, compare, doctor, profile
from varattn.cli.console import UsageError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="varattn", description="Variable-length attention for packed fine-tuning."
    )
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for command in (doctor, profile, compare, bench):
        command.add_command(commands)
    options = parser.parse_args(arguments)
    try:
        return options.run(options)
    except UsageError as error:
        print(f"varattn: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
