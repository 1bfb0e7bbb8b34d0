"""The command line. Each command is a module with `add_arguments(parser)` and `run(args)`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import nonlin
from nonlin.cli import audit, bench, info, source
from nonlin.extras import MissingExtraError

_COMMANDS = {"bench": bench, "audit": audit, "source": source, "info": info}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized"):
            options = [each.option_strings[-1] for each in self._actions if each.option_strings]
            message += f"; choose from {', '.join(options)}"
        self.exit(2, f"{self.prog}: {' '.join(message.split())}\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="nonlin", description=nonlin.__doc__)
    parser.add_argument("--version", action="version", version=f"nonlin {nonlin.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="command")
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    args, unknown = parser.parse_known_args(argv)
    command = commands.choices.get(args.command, parser)
    if unknown:
        command.error(f"unrecognized arguments: {' '.join(unknown)}")
    if args.command is None:
        parser.error(f"give a command: {', '.join(_COMMANDS)}")
    try:
        status: int = _COMMANDS[args.command].run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as head, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (ValueError, MissingExtraError, OSError, MemoryError) as error:
        command.error(str(error))
    except KeyboardInterrupt:
        return 130
    return status
