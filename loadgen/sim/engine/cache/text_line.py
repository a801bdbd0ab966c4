"""One line of the text tree."""

from typing import TYPE_CHECKING

from loadgen.core.shape import Prompt

if TYPE_CHECKING:
    from loadgen.sim.engine.cache.block_pool import BlockRun
    from loadgen.sim.engine.cache.text_tree import Content


class TextLine:
    """The text from a fork to a tip. It lives for as long as a request, a cached block or a branch refers to it."""

    __slots__ = ("__weakref__", "changes", "is_reply", "marks", "number", "parent", "path", "readers", "runs", "tokens")

    def __init__(self, number: int, parent: "TextLine | None", *, is_reply: bool) -> None:
        self.number, self.parent = number, parent
        self.is_reply = is_reply  # it began with a reply
        self.path: Prompt = ()  # from the root to the tip
        self.tokens = 0
        self.readers: dict[Content, int] = {}  # the requests in the engine, and where each leaves this line
        self.runs: dict[int, list[BlockRun]] = {}  # see `PrefixIndex` for this and `marks`
        self.marks: dict[int, dict[int, list[BlockRun]]] = {}
        self.changes = 0  # goes up whenever one of its blocks is cached, freed or evicted
