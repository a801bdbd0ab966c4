"""A capture in the terminal."""

import shlex
from pathlib import Path

from loadgen.core.observer import Observer
from loadgen.live.capture.capture import Capture
from loadgen.report.run.terminal import print_summary
from loadgen.report.terminal import console, print_note, print_warnings, printable


class CaptureNotices(Observer):
    def note(self, text: str) -> None:
        print_note(text, stderr=True)

    def warn(self, text: str) -> None:
        print_warnings([text])


def announce(url: str, folder: Path) -> None:
    """On standard error, which leaves standard output to the result."""
    console(stderr=True).print(
        printable(f"Listening on {url} and recording into {folder}. Ctrl-C stops it and prints the summary."),
        f"Point your agent at it: OPENAI_BASE_URL={url}/v1 or ANTHROPIC_BASE_URL={url}",
        sep="\n",
    )


def print_capture(result: Capture) -> None:
    print_summary(result)
    for title, misses in (("the agent", result.misses), ("the server", result.server_misses)):
        if misses:
            console().print(f"\nReuse that {title} loses", style="bold")
            console().print(*(printable(miss.sentence()) for miss in misses), sep="\n")
    if result.tasks:
        folder = shlex.quote(str(result.folder))
        print_note(f"\nNext: loadgen inspect {folder}, or loadgen plan --like {folder}")
