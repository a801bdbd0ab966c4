"""The API server in front of an engine: what it adds to a request's time on the way in and on the way out."""

from random import Random

from loadgen.sim.engine.batch import Cost
from loadgen.sim.engine.request import EngineRequest
from loadgen.sim.timing.terms import Terms
from loadgen.sim.timing.work import Amount

JITTER = 0.3  # assumed: the spread of the logarithm of a request's time on the way in
_NO_WORK = Terms()


def handling_seconds(prompt_tokens: Amount, terms: Terms) -> Amount:
    """HTTP and the chat template; and tokenising and hashing, which grow with the prompt, cached or not."""
    return terms.handling_s + terms.tokenize_s * prompt_tokens


def request_seconds(prompt_tokens: Amount, terms: Terms) -> Amount:
    """From the client to the scheduler, with no other request in the way."""
    return terms.request_s + handling_seconds(prompt_tokens, terms)


class Frontend:
    """One process with one tokeniser, so requests take turns. They are received and delivered in the order of time."""

    def __init__(self, cost: Cost, seed: int, terms: Terms = _NO_WORK) -> None:
        self.streams = 0
        self._cost = cost
        self._terms = terms
        self._rng = Random(f"frontend/{seed}")
        self._free_s = self._delivered_s = 0.0

    def receive(self, sent_s: float, prompt_tokens: int) -> float:
        """When the scheduler sees a request that the client sent at `sent_s`."""
        self.streams += 1
        turn_s = max(sent_s, self._free_s)
        self._free_s = turn_s + handling_seconds(prompt_tokens, self._terms)
        jitter = self._rng.lognormvariate(-(JITTER**2) / 2, JITTER)  # 1 on average
        return turn_s + jitter * self._cost.frontend_s(prompt_tokens)

    def deliver(self, request: EngineRequest) -> tuple[float, float]:
        """When the client has a finished request's first token, and its last.

        A step's chunks go out one stream after another. A server that falls behind merges them, so no queue builds up.
        """
        delay_s = self.streams * self._terms.chunk_s
        self.streams -= 1
        self._delivered_s = max(self._delivered_s, request.end_s + delay_s)
        return request.first_token_s + delay_s, self._delivered_s
