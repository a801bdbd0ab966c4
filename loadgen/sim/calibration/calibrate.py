"""`loadgen calibrate`: from measured runs to a profile."""

from collections.abc import Iterator, Sequence
from os.path import commonpath
from pathlib import Path

from loadgen.analysis.run.steady_window import task_rate
from loadgen.analysis.run.summarize import summarize
from loadgen.analysis.run.warnings import distortions
from loadgen.core.errors import InputError
from loadgen.core.files import pretty_json, write_atomically
from loadgen.core.vllm.releases.release import choose_release
from loadgen.core.warnings import Caveat, Kind
from loadgen.sim.calibration.cases import Case, FrozenCase
from loadgen.sim.calibration.fit import SEEDS, correct
from loadgen.sim.recorded_run import RecordedRun, open_recorded_run
from loadgen.sim.sizing.cards import CARDS, Card, load_card
from loadgen.sim.sizing.model_config import load_model
from loadgen.sim.sizing.unmodelled import flag_warnings
from loadgen.sim.timing.profile import Coverage, Hardware, ModelIdentity, Profile, RunFit, load_profile
from loadgen.sim.timing.terms import Terms

MAX_FOLDS = 8
POOR_FIT = 0.1
MOST_LOST = 0.02  # of the time in requests, to tasks that failed. Real traffic always has a few


def calibrate(
    runs: Path | str | Sequence[Path | str],
    model: Path | str | None = None,
    *,
    out: Path | str | None = None,
    card: Path | str | None = None,
    vllm_flags: str | Sequence[str] = (),
    vllm_version: str | None = None,
) -> Profile:
    """Correct a card's default terms by measured runs of one model on one host, and write the profile to `out`.

    Each of `runs` is a run folder, or a folder with run folders below it. `model` and `card` default to the runs' own.
    `vllm_flags` and `vllm_version` apply to every run, for what the runs did not record.
    """
    if out is not None:
        _check_replaceable(Path(out))
    recordings = [
        open_recorded_run(folder) for folder in _run_folders([runs] if isinstance(runs, Path | str) else runs)
    ]
    _check_alike(recordings, vllm_version)
    hardware = Hardware(_choose_card(card, recordings))
    config = recordings[0].model() if model is None else load_model(model)
    cases = [Case.of(recording, config, hardware, vllm_flags, vllm_version) for recording in recordings]

    corrected = correct(cases)
    terms, frozen = corrected.terms, corrected.runs
    fits = list(_run_fits(recordings, frozen, terms))
    of_agents = [index for index, case in enumerate(cases) if case.has_agents] if len(cases) > 1 else []
    for fold in filter(None, (of_agents[start::MAX_FOLDS] for start in range(MAX_FOLDS))):
        blind = corrected.terms_without(fold)
        for index in fold:
            errors = FrozenCase(cases[index], blind, SEEDS).errors(blind)
            fits[index].held_out_error, fits[index].held_out_energy_error = errors
    held_out = [abs(each.held_out_error) for each in fits if each.held_out_error is not None]
    profile = Profile(
        model=ModelIdentity.of(cases[0].simulation.server.model),
        card=hardware.card.model_dump(),
        vllm_version=cases[0].simulation.server.release.version,
        terms=terms,
        coverage=Coverage.joined(run.steps.coverage for run in frozen),
        energy_fitted=any(recording.run.info.joules for recording in recordings),
        error=max(held_out, default=None),
        runs=fits,
        warnings=list(dict.fromkeys(_warnings(recordings, cases, fits))),
    )
    if out is not None:
        _save(profile, Path(out))
    return profile


def _run_folders(paths: Sequence[Path | str]) -> list[Path]:
    folders: dict[Path, Path] = {}
    for path in map(Path, paths):
        if not (found := sorted(path.rglob("run.json"))):
            raise InputError(f"{path} is not a run folder and holds none. `loadgen run --probe` records some.")
        folders |= {file.parent.resolve(): file.parent for file in found}
    if not folders:
        raise InputError("Give at least one run folder. `loadgen run --probe` records some.")
    return list(folders.values())


def _check_alike(recordings: Sequence[RecordedRun], vllm_version: str | None) -> None:
    for recording in recordings:
        if (info := recording.run.info).source != "measured" or info.is_diagnosis:
            what = "a diagnosis" if info.is_diagnosis else "simulated"
            raise InputError(f"{recording.folder} is {what}, and a profile needs measured runs. Leave it out.")
        run, replayed = recording.run, {task.task for task in recording.tasks}
        lost = (step for step in run.steps if (step.failed if run.info.window else step.task not in replayed))
        lost_s = sum(step.latency_s for step in lost)
        if run.info.status != "finished" or lost_s > MOST_LOST * sum(step.latency_s for step in run.steps):
            raise InputError(f"Not every task in {recording.folder} completed, so it cannot be replayed. Leave it out.")
        if any(step.prompt_tokens is None for step in run.steps if not step.failed):
            raise InputError(
                f"The server did not count the tokens of every request in {recording.folder}. Leave it out."
            )
        for distortion in distortions(run, summarize(run)):
            raise InputError(f"{recording.folder} does not show the server's own speed, so leave it out. {distortion}")
    cards = {each.card.name if each.card else each.run.info.card: each.folder for each in recordings}
    models = {each.run.info.server.model: each.folder for each in recordings}
    versions = {each.reported.vllm_version: each.folder for each in recordings}
    if vllm_version is not None:
        versions.setdefault(choose_release(vllm_version).asked_for, Path("--vllm-version"))
    for what, folders in (("card", cards), ("model", models), ("release of vLLM", versions)):
        if len(named := [f"{folder} has {name}" for name, folder in folders.items() if name]) > 1:
            raise InputError(f"A profile is for one {what}, but {named[0]} and {named[1]}. Calibrate them apart.")


def _choose_card(name: Path | str | None, recordings: Sequence[RecordedRun]) -> Card:
    theirs = next(filter(None, (recording.card for recording in recordings)), None)
    if name is None:
        if theirs is None:
            said = recordings[0].run.info.card or "none"
            raise InputError(f"The runs name no known card ({said}). Give --card a preset, or a YAML file of yours.")
        return theirs
    card = load_card(name)
    if theirs and card != theirs and card in CARDS.values():
        raise InputError(f"The runs were measured on {theirs.name}, not on {card.name}. Leave out --card.")
    return card


def _run_fits(recordings: Sequence[RecordedRun], frozen: Sequence[FrozenCase], terms: Terms) -> Iterator[RunFit]:
    folders = [recording.folder.resolve() for recording in recordings]
    root = commonpath([folder.parent for folder in folders])
    for recording, folder, run in zip(recordings, folders, frozen, strict=True):
        error, energy_error = run.errors(terms)
        name, rate = str(folder.relative_to(root)), task_rate(recording.run).value
        yield RunFit(run=name, tasks_per_hour=rate, error=error, energy_error=energy_error)


def _warnings(recordings: Sequence[RecordedRun], cases: Sequence[Case], fits: Sequence[RunFit]) -> Iterator[Caveat]:
    if poor := [fit.run for fit in fits if abs(fit.error) > POOR_FIT]:
        yield Caveat(
            Kind.POOR_FIT,
            f"The fit misses {', '.join(poor)} by more than {POOR_FIT:.0%}, and results with this profile get a "
            "range at least that wide.",
            "Check that the runs were all on one host, with nothing else on the GPU.",
        )
    if not any(recording.run.info.joules for recording in recordings):
        yield Caveat(
            Kind.NO_ENERGY,
            "The runs hold no energy, so the card's power stays uncorrected.",
            "To measure it, run on the server's host.",
        )
    if unflagged := sum(recording.run.info.server.args is None for recording in recordings):
        yield Caveat(
            Kind.ASSUMED,
            f"{unflagged} of the runs did not record their vLLM flags. Where none follow `--`, the fit takes "
            "vLLM's defaults for batch limits and CUDA graphs, and MTP for drafts if the model has it.",
        )
    yield from cases[0].simulation.server.release.caveats
    yield from flag_warnings(cases[0].simulation.server.flags)


def _check_replaceable(out: Path) -> None:
    try:
        if out.exists():
            load_profile(out)
    except InputError as error:
        raise InputError(f"{out} exists and is not a profile. Give --out a new file's name.") from error


def _save(profile: Profile, out: Path) -> None:
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out, pretty_json(profile))
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Give --out another file.") from error
