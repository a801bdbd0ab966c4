"""From a study's comparisons to one ranking and one recommendation."""

from msgspec.structs import replace

from loadgen.analysis.estimate import Estimate
from loadgen.study.results import Rank, Recommendation, Study

_OUT_OF_THE_RUNNING = ("no_verdict", "changes_answers")


def ranked(study: Study) -> Study:
    ranks = (_rank(study, name) for name in study.own_arms if name in study.arms)
    ranking = sorted(ranks, key=lambda rank: (rank.verdict in _OUT_OF_THE_RUNNING, -(rank.rate or 0)))
    best = next((rank for rank in ranking if rank.verdict in ("baseline", "faster")), None)
    unfinished = study.status != "finished" and len(ranking) < len(study.own_arms)
    if best is None or unfinished:
        return replace(study, ranking=ranking, recommendation=None)
    report = study.details[best.arm]
    ties = [rank.arm for rank in ranking if rank is not best and _is_tie(study, best, rank)]
    command = report.serve_command or report.command
    return replace(
        study,
        ranking=ranking,
        recommendation=Recommendation(arm=best.arm, flags=best.flags, command=command, ties=ties),
    )


def _rank(study: Study, name: str) -> Rank:
    """A baseline stands only if some candidate could be judged against it."""
    rank = Rank(arm=name, flags=study.details[name].flags, rate=study.rate(name), verdict="no_verdict")
    if (comparison := study.comparisons.get(name)) is None:
        return replace(rank, verdict="baseline") if _margins(study, name) else rank
    rank = replace(rank, change=comparison.change, interval=comparison.interval)
    if _changes_answers(study, name):
        return replace(rank, verdict="changes_answers")
    return replace(rank, verdict=comparison.verdict) if comparison.interval else rank


def _changes_answers(study: Study, name: str) -> bool:
    """So does an arm that only repeats the answers of a candidate which changed them."""
    unseen = dict(study.comparisons)
    while comparison := unseen.pop(name, None):
        if comparison.answers == "not_equivalent":
            return True
        name = str(study.details[name].baseline)
    return False


def _margins(study: Study, name: str) -> list[float]:
    """For each comparison that the arm is in, how far the true ratio may exceed the one that was found."""
    return [
        comparison.ratio.margins[1]
        for candidate, comparison in study.comparisons.items()
        if name in (candidate, study.details[candidate].baseline) and comparison.interval and comparison.ratio.value
    ]


def _is_tie(study: Study, best: Rank, other: Rank) -> bool:
    """Two arms that were not compared directly are taken to be as uncertain as the comparisons that they are in."""
    if other.verdict in _OUT_OF_THE_RUNNING or study.details[best.arm].baseline == other.arm:
        return False
    if study.details[other.arm].baseline == best.arm:
        return other.verdict == "inconclusive"
    margin = max([0.0, *_margins(study, best.arm), *_margins(study, other.arm)])
    return Estimate.within((other.rate or 0) / (best.rate or 1), margin, margin, None).verdict != "slower"
