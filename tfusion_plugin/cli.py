"""The `tfusion` program: argument parsing, dispatch to a command, and exit statuses."""

import io
import logging
import os
import re
import sys
import warnings
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable, Sequence
from typing import NoReturn, override

from tfusion_plugin.commands import (
    evaluate,
    export,
    extract,
    fit,
    link,
    live,
    registry,
    report,
    run,
    search,
    train,
    zoo,
)
from tfusion_plugin.commands.arguments import add_shared_arguments
from tfusion_plugin.errors import InputError

COMMAND_MODULES = (
    run,
    live,
    train,
    extract,
    export,
    fit,
    search,
    link,
    report,
    registry,
    evaluate,
    zoo,
)
"""In the order of `--help`."""
GROUP_SUMMARIES = {
    "registry": "list a registry's changes, erase a person, back it up, or set its retention",
    "zoo": "list torchreid's trained models, or benchmark some",
}
"""The help text of each command that has subcommands."""
EXIT_INPUT_ERROR, EXIT_INTERRUPTED, EXIT_BROKEN_PIPE = 2, 130, 141
"""The last two are the statuses that a shell reports for SIGINT and SIGPIPE."""

# torchreid's evaluator is never used. Set on import, so that it applies in spawned workers too.
warnings.filterwarnings("ignore", "Cython evaluation")


def main(argv: Sequence[str] | None = None) -> None:
    """Run one `tfusion` command.

    Args:
        argv: The arguments after the program's name. The default is `sys.argv[1:]`.

    Raises:
        SystemExit: With status 2 and one message on stderr for invalid input, with 130 after
            Ctrl-C, and with 141 if stdout is a closed pipe.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a pipe on Windows cannot encode α
    logging.basicConfig(format="%(message)s")
    try:
        try:
            args = _parse_arguments(list(sys.argv[1:] if argv is None else argv))
            args.run(args)
        finally:
            print(end="", flush=True)
    except InputError as error:
        # The message may quote a file's content, so control characters are replaced.
        message = re.sub(r"[\0-\t\v-\x1f\x7f-\x9f]", "?", _redact_urls(str(error)))
        print(f"tfusion: error: {message}", file=sys.stderr)
        sys.exit(EXIT_INPUT_ERROR)
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        sys.exit(EXIT_BROKEN_PIPE)


def _redact_urls(message: str) -> str:
    """Hide each URL that may hold a password: any of a stream, and any with credentials."""
    pattern = r"(?i)\b((?:rtsps?|rtmps?|srt|udp):/|https?:/(?=\S*(?:@|pass|pwd|token)))\S+"
    return re.sub(pattern, r"\1/…", message)


class _RedactingParser(ArgumentParser):
    """A parser whose usage errors, which quote arguments, show no password."""

    @override
    def error(self, message: str) -> NoReturn:
        super().error(_redact_urls(message))


def _parse_arguments(argv: list[str]) -> Namespace:
    root_parser, command_parsers = _build_parsers()
    word_count = 2 if argv and argv[0] in GROUP_SUMMARIES else 1
    if (name := " ".join(argv[:word_count])) not in command_parsers:
        root_parser.parse_args(argv)  # prints the help or a usage error, and exits
    # Only a parser without subparsers accepts KEY VALUE pairs between flags.
    return command_parsers[name].parse_intermixed_args(argv[word_count:])


def _build_parsers() -> tuple[ArgumentParser, dict[str, ArgumentParser]]:
    """Return the root parser, and each command's parser by its full name, such as "zoo list"."""
    description = "Match people across cameras by appearance and time."
    root_parser = _RedactingParser(prog="tfusion", description=description)
    subparsers = {"": root_parser.add_subparsers(required=True, metavar="COMMAND")}
    command_parsers: dict[str, ArgumentParser] = {}

    def add_parser(
        name: str, handler: Callable[[Namespace], None], summary: str, example: str
    ) -> ArgumentParser:
        group, _, subcommand = name.rpartition(" ")
        if group not in subparsers:
            group_parser = subparsers[""].add_parser(group, help=GROUP_SUMMARIES[group])
            subparsers[group] = group_parser.add_subparsers(required=True, metavar="COMMAND")
        parser = command_parsers[name] = subparsers[group].add_parser(
            subcommand,
            help=summary,
            description=summary,
            epilog=f"example:\n  tfusion {name} {example}",
            formatter_class=RawDescriptionHelpFormatter,
        )
        parser.set_defaults(run=handler)
        return parser

    for module in COMMAND_MODULES:
        module.add_parsers(add_parser)
    for parser in command_parsers.values():
        add_shared_arguments(parser, "--device")
    return root_parser, command_parsers
