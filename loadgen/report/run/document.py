"""The documents of a run and of a probe."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from loadgen.analysis.run.summary import Probe, Summary
from loadgen.core.run_folder import FAILED, read_info, read_run
from loadgen.report.document import (
    FILES,
    PAGE,
    TERMINAL,
    Block,
    Code,
    Deferred,
    Document,
    Facts,
    Paragraph,
    Section,
    Table,
    Tile,
    Tiles,
)
from loadgen.report.requirements import requirement_lines
from loadgen.report.run.commands import run_commands
from loadgen.report.run.text import headline, reuse_chart, rows, subtitle
from loadgen.report.run.verdicts import simulation_notes, verdicts
from loadgen.report.units import counted, number, percent, seconds, whole

_CAUSES = {
    "wrong_answer": "gave a wrong answer",
    "no_answer": "gave no answer",
    "no_tool_call": "called no tool",
    "unparsed_call": "ended on an unparsed call",
    "step_limit": "reached --max-steps",
    "output_limit": "reached --max-tokens",
    "not_fixed": "left the code unfixed",
    "needless_change": "changed other files",
    "files_not_named": "did not name the changed files",
    "wrong_actions": "took the wrong actions",
    "codes_not_quoted": "did not quote the codes",
    "errored": "ended in an error",
    "too_long": "outgrew the context",
}


def run_document(summary: Summary, more: Sequence[Block] = ()) -> Document:
    meaning, notes = "\n".join(verdicts(summary)), "\n".join(simulation_notes(summary))
    partial = f"This run is {summary.status}: its figures cover only the part that ran."
    blocks = [
        Tiles(list(_tiles(summary))),
        *([] if summary.workload == "plain" else [reuse_chart([("", summary, False)])]),
        Deferred(lambda: _over_time(summary), shown_in=PAGE),
        Facts(list(rows(summary)), "All figures"),
        _failures(summary),
        Paragraph(meaning, shown_in=TERMINAL),
        Paragraph(notes, shown_in=TERMINAL),
        *more,
        Deferred(lambda: _commands(summary), shown_in=FILES),
        Paragraph(_where(summary.folder), "quiet", shown_in=TERMINAL),
    ]
    return Document(
        Path(summary.folder).resolve().name if summary.folder else "run",
        headline(summary),
        blocks,
        lead=[
            Paragraph(meaning, shown_in=FILES),
            Paragraph(notes, "quiet", shown_in=FILES),
            Paragraph(partial * summary.partial, "bad", shown_in=FILES),
        ],
        gates=list(requirement_lines(summary.requirements, summary.source, {})),
        subtitle=subtitle(summary),
        source=summary.source,
        warnings=summary.warnings,
    )


def probe_document(probe: Probe) -> Document:
    loads = [
        (
            name,
            whole(run.steps),
            seconds(run.ttft_s.p50 if run.ttft_s else None),
            number(run.output_tokens_per_s),
            whole(run.mean_watts),
        )
        for name, run in probe.runs.items()
    ]
    blocks = [
        Table("Loads", ("Load", "Steps", "First token", "Tokens/s", "Watts"), loads),
        Paragraph(f"Next: `loadgen calibrate {shlex.quote(probe.folder)} --model M --out profile.json`"),
    ]
    return Document("probe", f"Probed the server with {counted(len(loads), 'load')}", blocks, warnings=probe.warnings)


def _tiles(summary: Summary) -> Iterator[Tile]:
    if summary.captured:
        yield Tile("Steps", whole(summary.steps), f"in {counted(summary.tasks, 'task')}")
        yield Tile("Prompt tokens", whole(summary.prompt_tokens), "cached ones included")
        yield Tile("Output tokens", whole(summary.output_tokens), "reasoning included")
    else:
        yield Tile("Tasks an hour", number(summary.tasks_per_hour), f"from {counted(summary.tasks, 'task')}")
        yield Tile("Tokens a second", number(summary.output_tokens_per_s), "output")
    yield Tile("Cached", percent(summary.cached_fraction), "of prompt tokens")
    if summary.solved:
        yield Tile("Joules a solved task", number(summary.joules_per_solved_task), "on the GPU")
    elif not summary.captured:
        yield Tile("Joules a task", number(summary.joules_per_task), "on the GPU")


def _failures(summary: Summary) -> Table:
    families = summary.by_family if any(each.failures for each in summary.by_family) else []
    why = (", ".join(f"{n:,} {_CAUSES.get(cause, cause)}" for cause, n in each.failures.items()) for each in families)
    kept = Path(summary.folder, FAILED) if summary.folder else None
    return Table(
        "Why tasks failed",
        ("Family", "Solved", "Why the others failed"),
        [(each.family, f"{each.solved:,} of {each.tasks:,}", text) for each, text in zip(families, why, strict=True)],
        note=f"A few failed conversations are in the run folder, under {FAILED}/." if kept and kept.is_dir() else "",
        words=(0, 2),
    )


def _over_time(summary: Summary) -> Iterator[Block]:
    from loadgen.report.html.histories import run_charts  # matplotlib takes a second to import

    if summary.folder:
        yield from run_charts(read_run(Path(summary.folder)))


def _commands(summary: Summary) -> Iterator[Block]:
    if summary.folder and (commands := run_commands(read_info(Path(summary.folder)))):
        note = Paragraph("Rebuilt from the run's record. Secrets and connection options are left out.", "quiet")
        yield Section("Commands", [note, *(Code(*command) for command in commands)])


def _where(folder: str | None) -> str:
    return (
        f"Run folder: {folder}\nAs a page: `loadgen report {shlex.quote(folder)} --html report.html`" if folder else ""
    )
