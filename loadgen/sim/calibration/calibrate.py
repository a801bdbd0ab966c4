"""`loadgen calibrate`: from measured runs to a profile."""

from collections.abc import Iterator, Sequence
from os.path import commonpath
from pathlib import Path

import numpy as np

from loadgen.analysis.run.server_counters import moved
from loadgen.core.errors import InputError
from loadgen.core.files import pretty_json, write_atomically
from loadgen.core.records import Run
from loadgen.core.vllm import counters
from loadgen.core.vllm.flags import Flags
from loadgen.sim.calibration.fit import Case, FrozenCase, fit_terms, freeze
from loadgen.sim.calibration.frozen_steps import Timing, per_token
from loadgen.sim.recorded_run import RecordedRun, open_recorded_run
from loadgen.sim.simulation import Simulation, tasks_per_hour
from loadgen.sim.sizing.cards import CARDS, Card, load_card
from loadgen.sim.sizing.model_config import ModelConfig, load_model
from loadgen.sim.sizing.unmodelled import flag_warnings
from loadgen.sim.timing.cost import Terms
from loadgen.sim.timing.profile import Coverage, Hardware, ModelIdentity, Profile, RunFit, load_profile

SEEDS = 3
MAX_FOLDS = 8
POOR_FIT = 0.1


def calibrate(
    runs: Sequence[Path | str],
    model: Path | str | None = None,
    *,
    out: Path | str | None = None,
    card: Path | str | None = None,
    vllm_flags: Sequence[str] = (),
) -> Profile:
    """Fit the cost model to measured runs of one model on one host, and write the profile to `out`, if given.

    Each of `runs` is a run folder, or a folder with run folders below it. `model` and `card` default to the runs' own.
    `vllm_flags` apply to every run, for flags that the runs did not record.
    """
    if out is not None:
        _check_replaceable(Path(out))
    recordings = [open_recorded_run(folder) for folder in _run_folders(runs)]
    _check_alike(recordings)
    hardware = Hardware(_choose_card(card, recordings))
    config = recordings[0].model() if model is None else load_model(model)
    cases = [_case(recording, config, hardware, vllm_flags) for recording in recordings]

    # The steps depend on the terms a little, through the moments at which requests arrive: so fit, and fit again.
    rough = fit_terms([freeze(case, hardware.terms, seeds=1) for case in cases], hardware.terms)
    frozen = [freeze(case, rough, SEEDS) for case in cases]
    terms = fit_terms(frozen, hardware.terms, rough)

    fits = _run_fits(recordings, frozen, terms, hardware.terms)
    held_out = [abs(fit.held_out_error) for fit in fits if fit.held_out_error is not None]
    profile = Profile(
        model=ModelIdentity.of(cases[0].simulation.server.model),
        card=hardware.card.model_dump(),
        terms=terms,
        coverage=Coverage.joined(run.schedule.coverage for run in frozen),
        energy_fitted=any(case.measured.joules for case in cases),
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


def _check_alike(recordings: Sequence[RecordedRun]) -> None:
    for recording in recordings:
        if recording.run.info.source != "measured":
            raise InputError(f"{recording.folder} is simulated, and a profile needs measured runs. Leave it out.")
        if recording.run.info.status != "finished" or len(recording.tasks) < len(recording.run.tasks):
            raise InputError(f"Not every task in {recording.folder} completed, so it cannot be replayed. Leave it out.")
    cards = {each.card.name if each.card else each.run.info.card: each.folder for each in recordings}
    models = {each.run.info.server.model: each.folder for each in recordings}
    for what, folders in (("card", cards), ("model", models)):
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


def _case(recording: RecordedRun, model: ModelConfig, hardware: Hardware, vllm_flags: Sequence[str]) -> Case:
    run = recording.run
    try:
        server = recording.setup(model, hardware, vllm_flags).start()
    except InputError as error:
        raise InputError(f"{recording.folder}: {error}") from error
    if not recording.may_have_run(server):
        raise InputError(
            f"{recording.folder} did not run {model.name} with these flags: it has {run.info.server.model}, in blocks "
            f"of {run.info.server.block_size} tokens. Check --model, and give the flags that are missing after `--`."
        )
    acceptance = recording.acceptance(server, Flags())
    return Case(
        simulation=Simulation(server=server, hardware=hardware, agents=run.info.agents, acceptance=acceptance),
        tasks=recording.tasks,
        measured=_timing(run),
        chaotic=bool(moved(run.info, counters.PREEMPTIONS)),
    )


def _timing(run: Run) -> Timing:
    streamed = [(s.ttft_s, s.latency_s, s.output_tokens or 1) for s in run.steps if s.ttft_s is not None]
    ttft_s, latency_s, tokens = np.array(streamed).reshape(-1, 3).T
    wall_s = 3600 * len(run.tasks) / tasks_per_hour(run)
    return Timing(wall_s, run.info.joules or None, ttft_s, per_token(latency_s - ttft_s, tokens - 1))


def _run_fits(
    recordings: Sequence[RecordedRun], frozen: Sequence[FrozenCase], terms: Terms, prior: Terms
) -> list[RunFit]:
    """Each run of agent tasks is also simulated afresh, with terms that were fitted without it."""
    folders = [recording.folder.resolve() for recording in recordings]
    root = commonpath([folder.parent for folder in folders])
    fits = []
    for recording, folder, run in zip(recordings, folders, frozen, strict=True):
        error, energy_error = run.errors(terms)
        name, rate = str(folder.relative_to(root)), tasks_per_hour(recording.run)
        fits.append(RunFit(run=name, tasks_per_hour=rate, error=error, energy_error=energy_error))
    of_agents = [index for index, run in enumerate(frozen) if any(len(task.steps) > 1 for task in run.case.tasks)]
    for fold in filter(None, (of_agents[start::MAX_FOLDS] for start in range(MAX_FOLDS))):
        if others := [run for index, run in enumerate(frozen) if index not in fold]:
            blind = fit_terms(others, prior, terms)
            for index in fold:
                errors = freeze(frozen[index].case, blind, SEEDS).errors(blind)
                fits[index].held_out_error, fits[index].held_out_energy_error = errors
    return fits


def _warnings(recordings: Sequence[RecordedRun], cases: Sequence[Case], fits: Sequence[RunFit]) -> Iterator[str]:
    if all(fit.held_out_error is None for fit in fits):
        yield "No run of agent tasks could be held out, so the profile's error is unknown. Add one, and a probe."
    if poor := [fit.run for fit in fits if abs(fit.error) > POOR_FIT]:
        yield f"The fit misses {', '.join(poor)} by over {POOR_FIT:.0%}. Were all runs alone, on one host?"
    if not any(case.measured.joules for case in cases):
        yield "The runs hold no energy, so power stays at its data-sheet values. Run on the server's own machine."
    if unflagged := sum(recording.run.info.server.args is None for recording in recordings):
        yield (
            f"{unflagged} of the runs did not record their vLLM flags. Where none follow `--`, the fit takes vLLM's "
            "defaults for batch limits and CUDA graphs, and MTP for drafts if the model has it."
        )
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
