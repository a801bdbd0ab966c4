"""The documents of a run and of a probe, with the commands behind a run, rebuilt from its run.json."""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from itertools import takewhile
from pathlib import Path
from typing import Any

from loadgen.analysis.run.summary import Probe, Summary
from loadgen.core.records import RunInfo
from loadgen.core.run_folder import FAILED, read_info, read_run
from loadgen.core.secrets import mask_arguments
from loadgen.live.settings import Fleet, Sampling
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
from loadgen.report.run_text import headline, requirement_lines, reuse_chart, rows, simulation_notes, subtitle, verdicts
from loadgen.report.units import counted, number, percent, seconds, whole
from loadgen.workload.load import Load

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


def run_commands(info: RunInfo) -> list[tuple[str, str]]:
    """Each command's label and text. What the run did not record is left out."""
    model, flags = info.server.model or "MODEL", info.server.args
    load = [("The load", load_command(info))] if "url" in info.settings else []
    if info.is_captured:
        load = [("The capture", _joined(["loadgen", "capture", *_options(info.settings)]))]
    if info.source == "measured":
        variables = list(takewhile(lambda word: not word.startswith("-"), flags or ()))
        server = [*variables, "vllm", "serve", model, *(flags or [])[len(variables) :]]
        return load if flags is None else [("The server", _joined(server)), *load]
    profile = info.calibration.profile if info.calibration else None
    card, version = None if profile else info.card, info.server.vllm_version
    machine = _options({"model": model, "profile": profile, "card": card, "vllm_version": version})
    passed_on = ["--", *flags] if flags else []
    if load:
        return [("The stand-in server", _joined(["loadgen", "serve", *machine, *passed_on])), *load]
    words = [*machine, *_options({"like": info.settings.get("like")}), *_load_options(info), *_assumptions(info)]
    return [("The simulation", _joined(["loadgen", "simulate", *words, *passed_on]))]


def load_command(info: RunInfo) -> str:
    """The `loadgen run` that puts this run's load on a server."""
    settings = info.settings
    urls = [replica.url for replica in info.replicas] or [settings.get("url", "URL")]
    words = [
        *(word for url in urls for word in ("--url", str(url))),
        *_options({"model": settings.get("model")}),
        *_load_options(info),
        *_changed(Sampling, settings),
        *_changed(Fleet, settings),
        *["--no-warm-up"] * (settings.get("warm_up") is False),
    ]
    return _joined(["loadgen", "run", *words])


def _load_options(info: RunInfo) -> Iterator[str]:
    return _changed(Load, info.settings | {"agents": info.agents})


def _assumptions(info: RunInfo) -> Iterator[str]:
    if info.calibration and info.calibration.acceptance in ("given", "logged"):
        yield from ("--acceptance", ",".join(map(str, info.settings.get("acceptance", ()))))
    if info.calibration and info.calibration.spread:
        yield from ("--seeds", str(info.calibration.spread.seeds))
    if info.solve_rate and info.solve_rate.basis == "assumed":
        yield from ("--solve-rate", str(info.solve_rate.value))


def _changed(kind: type[Load | Sampling | Fleet], settings: Mapping[str, Any]) -> Iterator[str]:
    """Each field of `kind` is the flag of the same name."""
    defaults = {field.name: field.default for field in fields(kind)}
    if kind is Sampling:
        defaults["temperature"] = Sampling(thinking=bool(settings.get("thinking"))).temperature
    return _options({name: settings.get(name) for name, default in defaults.items() if settings.get(name) != default})


def _options(values: Mapping[str, Any]) -> Iterator[str]:
    for name, value in values.items():
        if value is not None and value != {}:
            yield f"--{name.replace('_', '-')}"
            if value is not True:
                yield json.dumps(value) if isinstance(value, dict) else str(value)


def _joined(words: list[str]) -> str:
    return shlex.join(mask_arguments(words))
