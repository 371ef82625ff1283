"""The `jaxrig` command. Each subcommand imports what it needs, so `doctor` survives a bad JAX."""

import argparse
import sys
from collections.abc import Sequence

import jaxrig
from jaxrig._cli import cache, doctor, run, setting_flags
from jaxrig._errors import JaxrigError


def _demo(_: argparse.Namespace) -> int:
    from jaxrig._cli import demo

    return demo.main()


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
        usage="jaxrig run [settings] script.py [args]",
        allow_abbrev=False,
    )
    setting_flags.add_to(command)
    command.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")
    command.set_defaults(main=run.main)

    command = commands.add_parser("cache", help="show or empty the compile cache")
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
