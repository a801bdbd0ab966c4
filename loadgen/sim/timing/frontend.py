"""The API server in front of an engine: what it adds to a request's time on the way in and on the way out."""

from random import Random

from loadgen.sim.engine.batch import Cost
from loadgen.sim.engine.request import EngineRequest

JITTER = 0.3  # assumed: the spread of the latency's logarithm


class Frontend:
    """Requests are received, and replies delivered, in the order of time."""

    def __init__(self, cost: Cost, seed: int) -> None:
        self._cost = cost
        self._rng = Random(f"frontend/{seed}")

    def receive(self, sent_s: float, prompt_tokens: int) -> float:
        """When the scheduler sees a request that the client sent at `sent_s`."""
        jitter = self._rng.lognormvariate(-(JITTER**2) / 2, JITTER)  # 1 on average
        return sent_s + jitter * self._cost.frontend_s(prompt_tokens)

    def deliver(self, request: EngineRequest) -> tuple[float, float]:
        """When the client has a finished request's first token, and its last."""
        return request.first_token_s, request.end_s
