"""The document of a calibration."""

from pathlib import Path

from loadgen.report.document import TERMINAL, Document, Paragraph, Table
from loadgen.report.units import UNKNOWN, counted, number
from loadgen.sim.timing.profile import Profile


def profile_document(profile: Profile, path: Path) -> Document:
    if profile.error is None:
        verdict = f"Fitted to {counted(len(profile.runs), 'run')}, with no run of agents to hold out"
    else:
        held_out = sum(fit.held_out_error is not None for fit in profile.runs)
        verdict = f"The speed is within {profile.error:.1%} on {counted(held_out, 'held-out run')}"
    coverage = profile.coverage
    scope = (
        f"vLLM {profile.vllm_version} · {profile.model.name} · {profile.card['name']} · prompts of "
        f"{coverage.shortest_prompt:,} to {coverage.longest_prompt:,} tokens · "
        f"up to {counted(coverage.largest_batch, 'request')} a step"
    )
    header = ("Run", "Measured tasks/h", "Fitted", "Held out", "Energy fitted", "Energy held out")
    rows = [
        (
            fit.run,
            number(fit.tasks_per_hour),
            *map(_signed, (fit.error, fit.held_out_error, fit.energy_error, fit.held_out_energy_error)),
        )
        for fit in profile.runs
    ]
    blocks = [Table("Errors", header, rows), Paragraph(f"Profile: {path}", "quiet", shown_in=TERMINAL)]
    return Document(path.name, verdict, blocks, subtitle=scope, warnings=profile.warnings)


def _signed(error: float | None) -> str:
    return UNKNOWN if error is None else f"{error:+z.1%}"
