"""What a capture says while it listens, and its document."""

import shlex
from pathlib import Path

from loadgen.core.observer import Observer
from loadgen.live.capture.capture import Capture
from loadgen.report.document import TERMINAL, Bullets, Document, Paragraph
from loadgen.report.run import run_document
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


def capture_document(result: Capture) -> Document:
    losers = {"the agent": result.misses, "the server": result.server_misses}
    losses = [
        Bullets(f"Reuse that {who} loses", [miss.sentence() for miss in misses or ()]) for who, misses in losers.items()
    ]
    folder = shlex.quote(str(result.folder))
    advice = f"Next: `loadgen inspect {folder}`, or `loadgen plan --like {folder}`" if result.tasks else ""
    return run_document(result, [*losses, Paragraph(advice, shown_in=TERMINAL)])
