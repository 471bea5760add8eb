"""The `varattn` command."""

import argparse
import contextlib
import io
import signal
import sys
import threading
from collections.abc import Iterator, Sequence

from varattn.cli import bench, compare, doctor, profile, tune
from varattn.cli.console import UsageError, cause_of, note


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="varattn", description="Variable-length attention for packed fine-tuning."
    )
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for command in (doctor, tune, profile, compare, bench):
        command.add_command(commands)
    options = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a name's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _ending_in_order():
            return options.run(options)
    except UsageError as error:
        note(f"varattn: error: {error}")
    except OSError as error:  # such as a name that is too long, or a full disk under stdout
        note(f"varattn: error: {cause_of(error)}{f': {error.filename}' if error.filename else ''}")
    except KeyboardInterrupt:
        return 130
    return 2


@contextlib.contextmanager
def _ending_in_order() -> Iterator[None]:
    """Make `kill` unwind the stack as Ctrl-C does, which ends children and removes their files."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    ours = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    with contextlib.ExitStack() as restore:
        for number in ours if threading.current_thread() is threading.main_thread() else ():
            signal.signal(number, lambda number, _: sys.exit(128 + number))
            restore.callback(signal.signal, number, signal.SIG_DFL)
        yield
