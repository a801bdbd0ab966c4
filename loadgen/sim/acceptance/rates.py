"""The rates that a simulation uses, where they come from, and how sure they are."""

from collections.abc import Iterator
from typing import NamedTuple

from loadgen.core.accuracy import RatesBasis
from loadgen.core.vllm.draft_rates import extend_rates, length_of, rates_for
from loadgen.core.warnings import Caveat, Kind
from loadgen.sim.acceptance.published import Lengths, published_lengths
from loadgen.sim.sizing.server import Server

TEXT_ERROR = 1.5  # assumed: another model and another tokenizer may pass so many times more of the drafts, or fewer
FEW_STEPS = 1000


class DraftRates(NamedTuple):
    """For each draft, the chance that it and all before it pass."""

    rates: tuple[float, ...]
    basis: RatesBasis
    steps: int | None = None  # that a log's lines counted


def rates_of(server: Server, known: DraftRates | None = None) -> DraftRates | None:
    """At the server's depth: those known, else the flags' synthetic ones, else the median of the published."""
    drafter = server.drafter
    if not drafter.tokens:
        return None
    if known:
        return known._replace(rates=extend_rates(known.rates, drafter.tokens))
    if drafter.synthetic_rates:
        return DraftRates(drafter.synthetic_rates, "synthetic")
    return DraftRates(rates_for(published_for(server).usual, drafter.tokens), "assumed")


def published_for(server: Server) -> Lengths:
    return published_lengths(server.drafter.kind.family, server.drafter.tokens)


def likely_lengths(server: Server, drafts: DraftRates) -> tuple[float, float] | None:
    """The least and the most tokens a step to expect of a real server. None where they were given or counted."""
    if drafts.basis == "assumed":
        lowest, _, highest = published_for(server)
        return lowest, highest
    if drafts.basis == "from_text":
        passed = sum(drafts.rates)
        return round(1 + passed / TEXT_ERROR, 2), round(1 + min(len(drafts.rates), passed * TEXT_ERROR), 2)
    return None


def acceptance_warnings(server: Server, known: DraftRates | None) -> Iterator[Caveat]:
    if (drafts := rates_of(server, known)) is None:
        return
    length = f"{length_of(drafts.rates):.2f} tokens a step"
    if drafts.basis == "assumed":
        lowest, _, highest = published_for(server)
        yield Caveat(
            Kind.ASSUMED_ACCEPTANCE,
            f"Draft acceptance is assumed: {length}, where published figures run from {lowest:.1f} to {highest:.1f}.",
            "Give --acceptance-length, or --like a run that measured it.",
        )
    elif drafts.basis == "from_text":
        yield Caveat(
            Kind.ACCEPTANCE_FROM_TEXT,
            f"Draft acceptance is worked out from the workload's text: {length}. Your model's own replies may differ.",
        )
    elif known and len(known.rates) < len(drafts.rates):
        rates = ",".join(f"{rate:.2g}" for rate in drafts.rates)
        yield Caveat(
            Kind.INEXACT_ACCEPTANCE,
            f"Draft acceptance, known to depth {len(known.rates)}, is extended to {rates}, or {length}.",
            "--acceptance-length sets it.",
        )
    elif known and known.basis == "logged" and len(known.rates) > len(drafts.rates):
        yield Caveat(
            Kind.INEXACT_ACCEPTANCE,
            f"The log is of {len(known.rates)} drafts. Its first {len(drafts.rates)} are taken, which yield {length}.",
        )
    if drafts.steps and drafts.steps < FEW_STEPS:
        yield Caveat(
            Kind.INEXACT_ACCEPTANCE,
            f"The log's acceptance rests on only {drafts.steps:,} steps.",
            "Paste more of its SpecDecoding lines.",
        )
