"""The `jaxrig` command, with a module for each subcommand.

JAX is imported only by the subcommands that need it, so that `doctor` works when JAX is broken.
`setting_flags` parses settings for `run` and for the IPython magic.
"""

import argparse
import contextlib
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import jaxrig
from jaxrig._cli import cache, doctor, run, setting_flags
from jaxrig._support.errors import JaxrigError


def _demo(_: argparse.Namespace) -> int:
    from jaxrig._cli import demo

    return demo.main()


def _bench(arguments: argparse.Namespace) -> int:
    jaxrig.configure()  # before anything else imports JAX
    from jaxrig._cli import bench

    return bench.main(arguments)


def _count(text: str) -> int:
    """Parse a positive count, such as 1000000, 1_000_000, 1,000,000 or 1e6."""
    with contextlib.suppress(ValueError):
        if (number := float(re.sub(r",(?=\d{3}\b)", "", text))).is_integer() and number >= 1:
            return int(number)
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxrig", description="Set JAX up, and check that it is.")
    parser.add_argument("--version", action="version", version=jaxrig.__version__)
    commands = parser.add_subparsers(required=True, metavar="command")

    command = commands.add_parser("demo", help="bootstrap a fit on every device")
    command.set_defaults(main=_demo)

    command = commands.add_parser("doctor", help="show versions, devices, settings and problems")
    command.add_argument("--json", action="store_true", help="print the report as JSON")
    command.set_defaults(main=doctor.main)

    command = commands.add_parser(
        "run",
        help="run a script under these settings",
        usage="jaxrig run [settings] [--processes N] (script.py | -m module) [args]",
        allow_abbrev=False,
    )
    setting_flags.add_to(command)
    command.add_argument("-m", dest="is_module", action="store_true", help="run a module instead")
    command.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")
    command.set_defaults(main=run.main)

    command = commands.add_parser("bench", help="time the kernels against XLA and against a copy")
    command.add_argument("--json", type=Path, metavar="FILE", help="also write the report here")
    command.add_argument("--rows", type=_count, help="by default 1e7 on a GPU and 1e6 elsewhere")
    command.add_argument("--columns", type=_count, default=32, help="of X and J; by default 32")
    command.set_defaults(main=_bench)

    command = commands.add_parser("cache", help="show or empty the cache of programs and tunings")
    command.add_argument("action", choices=["info", "clear"])
    command.set_defaults(main=cache.main)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        if words[:1] == ["run"]:
            words[1:] = setting_flags.normalise(words[1:])
        arguments = _parser().parse_args(words)
        return int(arguments.main(arguments))
    except JaxrigError as error:
        print(f"jaxrig: {error}", file=sys.stderr)
        return 2
