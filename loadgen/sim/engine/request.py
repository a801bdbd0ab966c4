"""A request inside the engine, and the tables of the blocks that it holds."""

from abc import ABC, abstractmethod

from loadgen.sim.engine.acceptance import Verifier
from loadgen.sim.engine.text_tree import Content


class EngineRequest:
    """Lengths and positions count from the start of the prompt."""

    def __init__(self, content: Content, max_tokens: int, verifier: Verifier, arrival_s: float) -> None:
        self.content = content
        self.prompt_tokens = content.prompt_tokens
        self.limit = self.prompt_tokens + max_tokens  # the scheduler knows this end in advance...
        self.stop = min(self.limit, content.tokens)  # ...but not that the model ends sooner
        self.verifier = verifier

        self.num_tokens = self.prompt_tokens  # with the output so far
        self.num_computed_tokens = 0  # whose KV exists, or will once the steps in flight or a load are done
        self.num_in_flight_tokens = 0
        self.num_output_placeholders = 0  # with async scheduling, the output of those steps if every draft passes
        self.num_output_placeholder_steps = 0  # and if none does
        self.num_spec_tokens = 0  # ready for the next step
        self.is_prefill_chunk = False
        self.admission_number = 0  # its place in the order of admission while it runs, or else 0
        self.has_run = self.finished = False
        self.is_deferred = False  # others have been let past it in the queue
        self.deferred_at = -1  # the count of changes to its blocks when a lookup last had to wait for the host

        self.shared_prefix_boundary = 0  # how far its lookup got in some groups, if others held it back
        self.known_hit = (-1, 0)  # its content's `changes` at the last look from the queue, and its hit then
        self.tables: list[BlockTable] = []
        self.room = self.free_at = self.cache_at = 0  # the least of its tables'

        self.cached_tokens: int | None = None  # at its first admission
        self.host_tokens = 0  # those of them that came from the host
        self.num_preemptions = 0
        self.arrival_s = self.admitted_s = self.first_token_s = self.end_s = arrival_s

    @property
    def output_tokens(self) -> int:
        return self.num_tokens - self.prompt_tokens

    @property
    def finish_reason(self) -> str:
        return "length" if self.stop == self.limit else "stop"


class BlockTable(ABC):
    """The blocks that one request holds in the groups of one kind. It holds nothing before `add_computed_blocks`."""

    first: int  # blocks before this one are not held
    idle: int  # blocks of its hit that nobody holds: they stop being free too
    room: int  # it needs no block for a step that ends here or before
    free_at: int  # it has nothing to give back while fewer tokens are done
    cache_at: int  # and nothing to cache while it has fewer

    def defers_hit(self) -> bool:
        """Whether its hit rests on a block that this step has yet to write, and that cannot be read meanwhile."""
        return False

    def cache_blocks_on_free(self, request: EngineRequest) -> None:
        return

    @abstractmethod
    def add_computed_blocks(self) -> None: ...

    @abstractmethod
    def blocks_to_allocate(self, start: int, end: int, reach: int, *, whole_prompt: bool) -> int:
        """The new blocks to compute from `start` to `end`, while a drafter writes up to `reach`."""

    @abstractmethod
    def allocate_new_blocks(self, start: int, end: int, reach: int) -> None:
        """Add the blocks that `blocks_to_allocate` counted."""

    @abstractmethod
    def cache_blocks(self, request: EngineRequest, tokens: int, hashed: int) -> None:
        """Let lookups find what is worth keeping of the first `tokens` tokens, as far as they have hashes."""

    @abstractmethod
    def remove_skipped_blocks(self, done: int) -> None:
        """Give back what no token after the first `done` will read."""

    @abstractmethod
    def free(self, *, last_group_first: bool) -> None:
        """Last block first, so that a prefix outlives what follows it."""


# So many tokens of a request, of which so many are drafts, and whether they end short of its last and yield nothing.
Scheduled = tuple[EngineRequest, int, int, bool]
