"""A request inside the engine."""

from loadgen.core.shape import Prompt, Segment
from loadgen.sim.engine.acceptance import Verifier
from loadgen.sim.engine.block_tables import AttentionTable, StateTable
from loadgen.sim.engine.prefix_index import Content


class EngineRequest:
    """Lengths and positions count from the start of the prompt."""

    def __init__(self, prompt: Prompt, output: Segment, max_tokens: int, verifier: Verifier, arrival_s: float) -> None:
        self.content = Content((*prompt, output))
        self.prompt_tokens = self.content.ends[-1] - output.tokens
        self.limit = self.prompt_tokens + max_tokens  # the scheduler knows this end in advance...
        self.stop = self.prompt_tokens + min(max_tokens, output.tokens)  # ...but not that the model ends sooner
        self.verifier = verifier

        self.tokens = self.prompt_tokens  # with the output so far
        self.computed = 0  # whose KV exists, or will once the steps in flight have run
        self.in_flight = 0
        self.promised = 0  # the output of the steps in flight if every draft passes; with async scheduling only
        self.drafts = 0  # ready for the next step
        self.mid_prefill = False
        self.running = False
        self.finished = False

        self.junction = 0  # where its lookup ran out of attention blocks, if no state was cached there
        self.attention: list[AttentionTable] = []
        self.states: StateTable | None = None
        self.quiet_until = 0  # a step that ends here or before takes, caches and releases no block

        self.cached_tokens: int | None = None  # at its first admission
        self.preemptions = 0
        self.arrival_s = self.admitted_s = self.first_token_s = self.end_s = arrival_s

    @property
    def output_tokens(self) -> int:
        return self.tokens - self.prompt_tokens

    @property
    def finish_reason(self) -> str:
        return "length" if self.stop == self.limit else "stop"
