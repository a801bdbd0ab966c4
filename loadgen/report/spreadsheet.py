"""Runs and studies as CSV that a spreadsheet opens as data."""

import csv
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from io import StringIO

from msgspec.structs import asdict

from loadgen.analysis.comparison.results import Comparison
from loadgen.analysis.run.summary import Summary
from loadgen.report.document import visible
from loadgen.study.results import Study

Cell = str | float | None

_FORMULA_START = re.compile(r"""(?:^|(?<=[;\t\n]))(?=[\s"]*[-=+@])""")
_SUMMARY_COLUMNS = """
    status model card workload agents tasks solved solved_basis errored too_long unfinished steps prompt_tokens
    output_tokens wall_s tasks_per_hour solved_per_hour output_tokens_per_s ttft_s.p50 ttft_s.p95 ttft_s.p99
    task_s.p50 task_s.p95 task_s.p99 cached_fraction reuse.full reuse.one_block_short reuse.partial reuse.none
    kv_cache_tokens block_size preemptions acceptance_rate joules_per_task joules_per_solved_task mean_watts
    offered_per_hour overloaded first_ttft_s.p50 first_ttft_s.p95 first_ttft_s.p99 later_ttft_s.p50 later_ttft_s.p95
    later_ttft_s.p99 tpot_s.p50 tpot_s.p95 tpot_s.p99 host_cached_fraction rewritten_fraction match_unit other_traffic
    vllm_version
"""
_PLAIN_STREAMS = (1, 8)
_COMPARISON_COLUMNS = "metric change interval_low interval_high interval_basis provisional memory_share verdict answers"


def csv_text(rows: Sequence[Mapping[str, Cell]]) -> str:
    """The first row's keys are the header. It starts with a byte order mark, by which Excel knows UTF-8."""
    text = StringIO()
    writer = csv.DictWriter(text, list(rows[0]) if rows else [])
    writer.writeheader()
    writer.writerows({column: _inert(cell) for column, cell in row.items()} for row in rows)
    return "\ufeff" + text.getvalue()


def _inert(cell: Cell) -> Cell:
    """An apostrophe keeps text from being read as a formula, also where semicolons or tabs part the cells."""
    return _FORMULA_START.sub("'", visible(cell)) if isinstance(cell, str) else cell


def run_csv(summary: Summary) -> str:
    row = {"source": summary.source, "folder": summary.folder, **dict(summary_cells(summary))}
    return csv_text([row | {"warnings": " ".join(summary.warnings)}])


def summary_cells(summary: Summary | None) -> Iterator[tuple[str, Cell]]:
    for column in _SUMMARY_COLUMNS.split():
        name, _, part = column.partition(".")
        value = getattr(summary, name) if summary else None
        yield column.replace(".", "_"), getattr(value, part) if part and value else value


def study_csv(study: Study) -> str:
    streams = sorted({*_PLAIN_STREAMS, *(count for arm in study.details.values() for count in arm.plain_tokens_per_s)})
    return csv_text([_arm_row(study, name, streams) for name in study.details])


def _arm_row(study: Study, name: str, streams: Sequence[int]) -> dict[str, Cell]:
    arm, summary, comparison = study.details[name], study.arms.get(name), study.comparisons.get(name)
    warnings = [*(summary.warnings if summary else ()), *(comparison.warnings if comparison else ())]
    return {
        "source": summary.source if summary else study.source,
        "arm": name,
        "label": arm.label,
        "role": arm.role,
        "baseline": arm.baseline,
        "control": arm.control,
        "launches": len(arm.runs),
        **dict(summary_cells(summary)),
        **{f"plain_tokens_per_s_{count}": arm.plain_tokens_per_s.get(count) for count in streams},
        **_change(comparison),
        "rank": next((place for place, rank in enumerate(study.ranking, 1) if rank.arm == name), None),
        "recommended": bool(study.recommendation and study.recommendation.arm == name),
        "flags": shlex.join(arm.flags),
        "command": arm.command,
        "url": arm.url,
        "failure": arm.failure,
        "warnings": " ".join(warnings),
    }


def _change(comparison: Comparison | None) -> dict[str, Cell]:
    known = asdict(comparison) if comparison else {}
    known["interval_low"], known["interval_high"] = known.get("interval") or (None, None)
    return {column: known.get(column) for column in _COMPARISON_COLUMNS.split()}
