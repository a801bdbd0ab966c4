"""One call to a model, as any log or proxy saw it. `None` always means "not recorded"."""

from collections.abc import Sequence

from msgspec import Struct

from loadgen.core.shape import Prompt
from loadgen.workload.messages import Message
from loadgen.workload.traces.chat_format import Turn

Settings = tuple[tuple[str, int], ...]  # those that a chat template may write into the prompt, each with its hash


class CallUsage(Struct, frozen=True, gc=False):
    prompt_tokens: int | None = None  # cached ones included
    output_tokens: int | None = None  # reasoning included
    cached_tokens: int | None = None
    written_tokens: int = 0  # to the cache, where the API tells
    left_out_cached: bool = False  # against its API's rule, so that they had to be added


class CallText(Struct, gc=False):
    """What a request puts before the model. It has no turns where the log kept only its options."""

    turns: Sequence[Turn]
    tools: Sequence[Message] = ()
    salt: str | None = None
    follows: str | None = None  # the `reply_id` of a call whose messages and reply the server puts before `turns`
    instructions: Turn | None = None  # a system prompt that stands first, and that no later call inherits
    max_tokens: int | None = None
    body: Message | None = None  # the logged request itself, where it holds just this prompt
    choices: int = 1
    settings: Settings = ()


class Call(Struct, kw_only=True, gc=False):
    where: str = ""
    id: str | None = None  # tells a record's copy from another call like it
    request: CallText | None = None
    hashed: Prompt | None = None  # the prompt, where the log has the hashes of its blocks in place of text
    reply: Turn | None = None
    reply_id: str | None = None
    usage: CallUsage = CallUsage()
    failed: bool = False
    start_s: float | None = None
    end_s: float | None = None
    wait_s: float | None = None  # since the conversation's previous reply, where the log states it
    conversation: str | None = None  # all calls that name the same one are one task
    agent: str | None = None  # the name that its sub-agents know it by, if not `conversation`
    parent: str | None = None  # that name of the one that started it. Both may be set until the last call is read
    session: str | None = None  # may hold several conversations, so it only decides where the text does not
    compacted: bool = False  # the log says that the history was replaced by a summary before this call
    replica: str | None = None
    api: str | None = None  # `chat`, `messages` or `responses`, where the log has the request's body
    model: str | None = None
