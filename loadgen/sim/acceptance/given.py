"""Acceptance in the forms that users have: rates by position, a mean length, or lines of vLLM's log."""

from collections.abc import Sequence
from dataclasses import dataclass
from os.path import isfile
from pathlib import Path

from loadgen.core.errors import InputError, listed
from loadgen.core.files import numbered_lines
from loadgen.core.vllm.draft_rates import check_rates, length_of, rates_for
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.server_settings import speculative_config
from loadgen.core.vllm.start_up_log import LoggedAcceptance, logs_acceptance, read_acceptance_log
from loadgen.sim.acceptance.rates import DraftRates
from loadgen.sim.sizing.server import Server

Shares = float | Sequence[float] | str  # --acceptance
Length = float | str | None  # --acceptance-length

_FROM_THE_LOG = "vLLM's SpecDecoding metrics line in quotes, or a file that holds such lines"


@dataclass(frozen=True, kw_only=True)
class GivenAcceptance:
    """One of the three forms."""

    flag: str
    rates: tuple[float, ...] = ()
    length: float | None = None
    logged: LoggedAcceptance | None = None
    is_bare: bool = False  # one number that is not written as a list, and so may be the log's average

    @property
    def depth(self) -> int | None:
        """Where it tells its own."""
        return len(self.logged.rates if self.logged else self.rates) or None

    def at(self, drafts: int) -> DraftRates:
        """`drafts` is the depth of the server that it was seen on. Rates by position keep their own."""
        if logged := self.logged:
            check_rates(logged.rates, "The log's rates by position")
            length = logged.length or 1 + drafts * (logged.average or 0)
            return DraftRates(logged.rates or self._rates_for(length, drafts), "logged", logged.steps)
        if self.length is not None:
            return DraftRates(self._rates_for(self.length, drafts), "given")
        if self.is_bare and drafts > 1 and 0 < (share := self.rates[0]) < 1:
            cure = "the length, with --acceptance-length" if self.flag == "--acceptance" else "the log's whole line"
            raise InputError(
                f"With {drafts} drafts, {self.flag} {share:g} may mean two things. As vLLM's `Avg Draft acceptance "
                f"rate` it is {1 + drafts * share:.2f} tokens a step: give {cure}. As the chance of the first draft it "
                f"is {length_of([share**place for place in range(1, drafts + 1)]):.2f}: give a list, '[{share:g}]'."
            )
        return DraftRates(self.rates, "given")

    def _rates_for(self, length: float, drafts: int) -> tuple[float, ...]:
        if length > drafts + 1:
            raise InputError(
                f"A step with num_speculative_tokens {drafts} yields at most {drafts + 1} tokens, and {self.flag} "
                f"gives {length:g}. Give the length that vLLM logs at that depth."
            )
        return rates_for(length, drafts)


def read_acceptance(shares: Shares = (), length: Length = None, flag: str = "--acceptance") -> GivenAcceptance | None:
    has_shares = bool(shares if isinstance(shares, str) else listed(shares))
    if has_shares and length is not None:
        raise InputError("--acceptance and --acceptance-length say the same thing. Give one of them.")
    if length is not None:
        return _read_length(length)
    return _read_shares(shares, flag) if has_shares else None


def given_rates(given: GivenAcceptance | None, server: Server) -> DraftRates | None:
    """By an option, or else by the log that was pasted as the server's flags."""
    if given and not server.drafter.tokens:
        raise InputError(f"{given.flag} is for a server that drafts. Give --speculative-config after `--`.")
    given = given or _in_pasted_log(server)
    return given.at(server.drafter.tokens) if given else None


def _in_pasted_log(server: Server) -> GivenAcceptance | None:
    log, drafter = server.flags.log, server.drafter
    if not (log and log.acceptance and drafter.tokens) or drafter.synthetic_rates:
        return None
    if log.words is not None:
        theirs, ours = (speculative_config(flags) or {} for flags in (Flags.parse(log.words), server.flags))
        if any(theirs.get(key) != ours.get(key) for key in ("method", "model")):
            return None
    return GivenAcceptance(flag="the pasted log", logged=log.acceptance)


def _read_length(value: float | str) -> GivenAcceptance:
    flag = "--acceptance-length"
    if logged := _logged(value, flag):
        return logged
    try:
        length = float(value)
    except ValueError as error:
        raise InputError(f"{flag} takes tokens a step, such as 2.6, or {_FROM_THE_LOG}, not {value}.") from error
    if not length >= 1:
        raise InputError(
            f"{flag} counts the model's own token too, so it is at least 1, not {length:g}. "
            "vLLM logs it as `Mean acceptance length`."
        )
    return GivenAcceptance(flag=flag, length=length)


def _read_shares(value: Shares, flag: str) -> GivenAcceptance:
    if logged := _logged(value, flag):
        return logged
    try:
        rates = tuple(map(float, value.strip("[] ").split(",") if isinstance(value, str) else listed(value)))
    except ValueError as error:
        raise InputError(f"{flag} takes shares such as 0.8,0.6, or {_FROM_THE_LOG}, not {value}.") from error
    if len(rates) == 1 and rates[0] > 1:
        raise InputError(f"{flag} takes shares from 0 to 1, not {rates[0]:g}. Tokens a step are --acceptance-length.")
    check_rates(rates, flag)
    is_list = "[" in value if isinstance(value, str) else not isinstance(value, int | float)
    return GivenAcceptance(flag=flag, rates=rates, is_bare=len(rates) == 1 and not is_list)


def _logged(value: Shares, flag: str) -> GivenAcceptance | None:
    if not isinstance(value, str):
        return None
    is_file = isfile(value)  # noqa: PTH113 (Path raises on a long text)
    lines = (line for _, line in numbered_lines(Path(value)) if logs_acceptance(line)) if is_file else [value]
    if logged := read_acceptance_log("\n".join(lines)):
        return GivenAcceptance(flag=flag, logged=logged)
    if is_file:
        raise InputError(f"{flag}: {value} holds no SpecDecoding metrics line. vLLM logs them only while it drafts.")
    return None
