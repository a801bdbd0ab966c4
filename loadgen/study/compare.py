"""`loadgen compare`: a study of two servers whose runs already exist."""

from functools import partial
from pathlib import Path

from loadgen.analysis.comparison.compare import check_max_loss, compare_runs, gate, read_launches
from loadgen.analysis.comparison.launches import median_summary
from loadgen.analysis.requirements import Rules, read_rules
from loadgen.core.vllm.flags import Flags
from loadgen.core.warnings import Kind
from loadgen.sim.resolve import resolve_hardware, resolve_model, resolve_setup
from loadgen.study.break_even import add_break_even
from loadgen.study.requirements import add_requirements
from loadgen.study.results import ArmReport, Role, Study

Name = Path | str | None


def compare_as_study(
    baseline: Path | str,
    candidate: Path | str,
    control: Name = None,
    *,
    max_loss: float | None = None,
    require: Rules = None,
    compare_loads: bool = False,
    model: Name = None,
    card: Name = None,
    profile: Name = None,
) -> Study:
    """`loadgen.compare`, in the form that every view takes. Its arms are named for their roles, and are not ranked."""
    check_max_loss(max_loss)
    rules = read_rules(require)
    if model:  # they may not be needed, and a slip in one should not pass for that
        resolve_model(model, Flags(), None, ())
    if card or profile:
        resolve_hardware(card, profile)
    folders: dict[Role, Name] = {"baseline": baseline, "candidate": candidate, "control": control}
    launches = {role: read_launches(Path(folder)) for role, folder in folders.items() if folder is not None}
    runs = {role: list(found.values()) for role, found in launches.items()}
    comparison = compare_runs(
        runs["baseline"], runs["candidate"], control=runs.get("control", ()), compare_loads=compare_loads
    )
    comparison.gate = gate(comparison, max_loss)
    resolve = partial(resolve_setup, model, card, profile, ())
    comparison = add_break_even(comparison, min(launches["baseline"]), min(launches["candidate"]), resolve)
    labels = (*_labels(Path(baseline), Path(candidate)), "control")
    details: dict[str, ArmReport] = {
        role: ArmReport(role=role, label=label, runs=[str(path) for path in found])
        for (role, found), label in zip(launches.items(), labels, strict=False)
    }
    details["candidate"].baseline, details["candidate"].control = "baseline", "control" if control else None
    study = Study(
        name=f"{labels[1]} against {labels[0]}",
        source=comparison.source,
        status="finished",
        folder=".",
        arms={role: median_summary(found) for role, found in launches.items()},
        comparisons={"candidate": comparison},
        details=details,
        warnings=[warning for warning in comparison.warnings if warning.kind is not Kind.NO_INTERVAL],
    )
    add_requirements(study, rules)
    return study


def _labels(baseline: Path, candidate: Path) -> tuple[str, str]:
    """The last two parts in which the paths differ."""
    pairs = zip(reversed(baseline.resolve().parts), reversed(candidate.resolve().parts), strict=False)
    unlike = [pair for pair in pairs if pair[0] != pair[1]][:2] or [("baseline", "candidate")]
    ours, theirs = ("/".join(reversed(parts)) for parts in zip(*unlike, strict=True))
    return ours, theirs
