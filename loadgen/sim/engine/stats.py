"""vLLM's counters."""

from collections import Counter

from loadgen.core.vllm import counters as names
from loadgen.sim.engine.config import EngineConfig
from loadgen.sim.engine.request import EngineRequest


class Stats:
    def __init__(self, config: EngineConfig) -> None:
        self.output_tokens = 0
        self._config = config
        self._prompt_tokens = self._cached_tokens = self._host_tokens = self._draft_tokens = 0
        self._steps_by_accepted = [0] * (config.draft_tokens + 1)
        self._endings: Counter[str] = Counter()

    def add_first_token(self, request: EngineRequest) -> None:
        self._prompt_tokens += request.prompt_tokens
        self._cached_tokens += request.cached_tokens or 0
        self._host_tokens += request.host_tokens

    def add_drafts(self, drafts: int, accepted: int) -> None:
        self._draft_tokens += drafts
        self._steps_by_accepted[accepted] += 1

    def add_verified(self, accepted: bytes) -> None:
        """Steps that each had every draft."""
        self._draft_tokens += len(accepted) * self._config.draft_tokens
        for drafts in range(len(self._steps_by_accepted)):
            self._steps_by_accepted[drafts] += accepted.count(drafts)

    def add_ending(self, request: EngineRequest) -> None:
        self._endings[request.finish_reason] += 1

    def counters(self, preemptions: int) -> dict[str, float]:
        """As run.json names them. Those that have not moved are left out."""
        by_accepted, on_gpu = self._steps_by_accepted, self._cached_tokens - self._host_tokens
        at_least = [sum(by_accepted[count:]) for count in range(len(by_accepted))]
        counts = {
            names.PROMPT_TOKENS: self._prompt_tokens,
            names.CACHE_QUERIES: self._prompt_tokens * self._config.prefix_caching,
            names.CACHE_HITS: on_gpu,
            names.EXTERNAL_HITS: self._host_tokens,
            names.labelled(names.CACHED_BY_SOURCE, source="device"): on_gpu,
            names.labelled(names.CACHED_BY_SOURCE, source="host"): self._host_tokens,
            names.OUTPUT_TOKENS: self.output_tokens,
            names.PREEMPTIONS: preemptions,
            **{names.labelled(names.REQUESTS, finished_reason=reason): n for reason, n in self._endings.items()},
            names.DRAFTS: at_least[0],
            names.DRAFT_TOKENS: self._draft_tokens,
            names.ACCEPTED_TOKENS: sum(at_least[1:]),
            **{names.labelled(names.ACCEPTED_BY_POSITION, position=at): n for at, n in enumerate(at_least[1:])},
        }
        return {name: float(count) for name, count in counts.items() if count}
