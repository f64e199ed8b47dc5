"""`tfusion live`: feed a registry from camera streams, or from sightings as JSON lines."""

import json
import math
import os
import re
import signal
import stat
import sys
import threading
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tfusion_plugin.commands.arguments import (
    DETECTION_ARGUMENTS,
    ParserFactory,
    add_shared_arguments,
    collect_config_pairs,
)
from tfusion_plugin.errors import InputError

POLL_INTERVAL = 0.25
"""Seconds between two checks for tracks that have timed out."""


def add_parsers(add_parser: ParserFactory) -> None:
    """Add `live`."""
    summary = "follow people in camera streams or JSON lines, and write identities as JSON lines"
    parser = add_parser("live", run_live, summary, "site.db --stream door=rtsp://camera/stream")
    parser.add_argument("registry", type=Path, help="it is created if missing")
    parser.add_argument(
        "--stream",
        action="append",
        nargs="+",
        default=[],
        metavar="CAMERA=URL",
        help="a camera's URL, webcam number or video file",
    )
    input_help = "without --stream: a file or pipe of sightings as JSON lines (default: stdin)"
    parser.add_argument("--input", type=Path, help=input_help)
    absence_help = "with JSON lines: a track ends after this many seconds of absence (default: 2)"
    parser.add_argument("--absence", type=float, default=2.0, help=absence_help)
    after_help = "first write the changes after this one, as after a restart"
    parser.add_argument("--after", type=int, metavar="CHANGE", help=after_help)
    add_shared_arguments(parser, *DETECTION_ARGUMENTS, "options")


def run_live(args: Namespace) -> None:
    """Print events as JSON lines until the input ends or a signal arrives."""
    if re.search(r"\w\w:[/\\]", str(args.registry)):  # a drive letter has only one character
        raise InputError(
            "The first argument is a URL, but must be the registry's file: "
            "tfusion live site.db --stream CAMERA=URL"
        )
    process_input = _process_streams if args.stream else _process_lines
    output_errors: list[OSError] = []
    with _defer_signals() as signals:
        for event in process_input(args, lambda: bool(signals or output_errors)):
            try:
                print(json.dumps(event), flush=True)
            except OSError as error:  # the open tracks are stored even if the consumer has ended
                output_errors[:] = [error]
    if output_errors:
        raise output_errors[0]
    if signals:
        sys.exit(128 + signals[0])


def _process_streams(args: Namespace, should_stop: Callable[[], bool]) -> Iterator[dict[str, Any]]:
    options = collect_config_pairs(args, *args.stream)
    streams = _parse_streams([argument for group in args.stream for argument in group])
    if args.input:
        raise InputError("--input and --stream exclude each other. Give one.")
    from tfusion_plugin import LivePipeline, Registry
    from tfusion_plugin.pipeline.feeding import check_streams
    from tfusion_plugin.pipeline.streams import StreamSource

    check_streams(StreamSource.from_mapping(streams))
    with (
        Registry(args.registry, timeout=math.inf, device=args.device) as registry,
        LivePipeline(
            registry,
            detector=args.detector,
            classes=args.classes,
            frame_rate=args.frame_rate,
            after=args.after,
            options=options,
        ) as pipeline,
    ):
        yield from pipeline.process_streams(streams, should_stop)


def _parse_streams(arguments: list[str]) -> dict[str, str]:
    """Split CAMERA=ADDRESS arguments. No message quotes one, as it may hold a password."""
    streams: dict[str, str] = {}
    for number, argument in enumerate(arguments, 1):
        camera, _, address = (part.strip() for part in argument.partition("="))
        if not (camera and address) or re.search("[:@].*[/@]", camera):
            raise InputError(f"--stream number {number} must be CAMERA=URL or CAMERA=FILE.")
        if camera in streams:
            raise InputError(f'Two streams are named "{camera}". Give each its own camera.')
        streams[camera] = address
    return streams


def _process_lines(args: Namespace, should_stop: Callable[[], bool]) -> Iterator[dict[str, Any]]:
    from tfusion_plugin import Registry
    from tfusion_plugin.registry.lines import read_lines
    from tfusion_plugin.registry.stream import LineProcessor

    if args.options or args.detector or args.classes:
        raise InputError("KEY VALUE pairs, --detector and --classes need --stream CAMERA=URL.")
    if not args.absence > 0:
        raise InputError(f"--absence is {args.absence}, but must be above 0.")
    try:
        # Not sys.stdin itself: Python aborts at exit if a thread is still reading that.
        file = open(args.input or sys.stdin.fileno(), "rb", closefd=bool(args.input))  # noqa: SIM115
    except OSError as error:
        raise InputError(f"{args.input}: cannot read it ({error.strerror}). Check it.") from error
    with Registry(args.registry, timeout=math.inf, device=args.device) as registry:
        lines = read_lines(file, POLL_INTERVAL, should_stop)
        is_recorded = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        processor = LineProcessor(registry, args.absence, args.after, wait=is_recorded)
        yield from processor.process_lines(lines)
    if not should_stop():  # or else a thread may still be reading
        file.close()


@contextmanager
def _defer_signals() -> Iterator[list[int]]:
    """Record the first terminating signal in the yielded list. A second one exits at once."""
    received: list[int] = []

    def record_signal(number: int, _frame: object) -> None:
        if received:
            sys.exit(128 + number)
        received.append(number)

    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    is_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {n: signal.signal(n, record_signal) for n in numbers if is_main_thread}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
