"""A study as Markdown and as CSV."""

from collections.abc import Iterator, Sequence

from msgspec.structs import asdict

from loadgen.analysis.comparison.results import Comparison
from loadgen.report.markdown import bullets, command_blocks, document, escaped, section, table
from loadgen.report.run.exports import summary_cells
from loadgen.report.spreadsheet import Cell, csv_text
from loadgen.report.study import findings as study_findings
from loadgen.report.study import text as study_text
from loadgen.study.results import Study

_PLAIN_STREAMS = (1, 8)
_COMPARISON_COLUMNS = "metric change interval_low interval_high interval_basis provisional memory_share verdict answers"


def study_markdown(study: Study) -> str:
    findings = study_findings.findings(study)
    headline, *reasons = study_findings.verdict(study)
    blocks = [
        f"# {escaped(study.name)}",
        f"**{escaped(headline)}** {escaped(' '.join(reasons))}".strip(),
        escaped(study_text.study_subtitle(study)),
        escaped(study.description or ""),
        table(*study_text.study_table(study)),
        study_text.table_note(study),
        *(f"## {escaped(finding.arm.label)}\n\n{escaped(' '.join(finding.sentences))}" for finding in findings),
        *section("Arms without a result", list(study_text.study_failures(study))),
        *_answers(study),
        *(("## Details", table(*study_findings.details_table(study))) if study.arms else ()),
        *section("Warnings", study.warnings),
        *command_blocks(study_findings.commands(study)),
    ]
    return document(blocks)


def _answers(study: Study) -> Iterator[str]:
    if study.lossless:
        yield "## Do the answers change?"
    for name, check in study.lossless.items():
        verdict = check.verdict.replace("_", " ")
        yield f"**{escaped(study.details[name].label)}: {verdict}.** {escaped(check.sentence)}"
        yield bullets([*(finding.summary for finding in check.findings), *check.doubts])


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
        **_differences(comparison),
        "command": arm.command,
        "url": arm.url,
        "failure": arm.failure,
        "warnings": " ".join(warnings),
    }


def _differences(comparison: Comparison | None) -> dict[str, Cell]:
    known = asdict(comparison) if comparison else {}
    known["interval_low"], known["interval_high"] = known.get("interval") or (None, None)
    return {column: known.get(column) for column in _COMPARISON_COLUMNS.split()}
