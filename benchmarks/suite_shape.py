"""Measure the task suite with a real tokenizer: its sizes, the error of loadgen's estimate, and its speed.

Usage: python benchmarks/suite_shape.py [SUITE]      (downloads SmolLM2's tokenizer once)
"""

import inspect
import json
import statistics
import sys
import textwrap
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from loadgen.workload.messages import Message
from loadgen.workload.suite.families import DEFAULT_SUITE, Suite
from loadgen.workload.tokens import REPLY_HEADER_TOKENS, TokenCounter, estimate_tokens

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPLY_HEADER = "<|im_start|>assistant\n"
OTHER_TEXT = {
    "Markdown (docs/reference/tasks.md)": (Path(__file__).parent.parent / "docs/reference/tasks.md").read_text(
        encoding="utf-8"
    ),
    "Python source": inspect.getsource(textwrap),
    "German": "Die Bestellung wurde gestern verschickt und müsste spätestens übermorgen bei Ihnen ankommen.",
    "Russian": "Заказ был отправлен вчера и должен прибыть не позднее пятницы.",
    "Chinese": "订单已于昨天发货。预计最迟后天送达。请注意查收。",
}


def render(messages: Sequence[Message], tools: Sequence[Message] = ()) -> str:
    """A ChatML template that lists the tools first and writes calls as Hermes does."""
    listing = "".join(json.dumps(tool, ensure_ascii=False) + "\n" for tool in tools)
    text = f"<|im_start|>system\nTools:\n{listing}<|im_end|>\n" if tools else ""
    for message in messages:
        text += f"<|im_start|>{message['role']}\n{message['content']}"
        for call in message.get("tool_calls", ()):
            body = {"name": call["function"]["name"], "arguments": json.loads(call["function"]["arguments"])}
            text += f"<tool_call>\n{json.dumps(body, ensure_ascii=False)}\n</tool_call>"
        text += "<|im_end|>\n"
    return text


def spread(values: Sequence[float], form: str = ",.0f") -> str:
    return " / ".join(format(value, form) for value in (min(values), statistics.median(values), max(values)))


def family_row(name: str, tools: list[Message], chats: list[list[Message]], count: Callable[[str], int]) -> str:
    counter = TokenCounter()
    finals = [count(render(chat[:-1], tools) + REPLY_HEADER) for chat in chats]
    estimates = [counter.tools(tools) + sum(map(counter.message, chat[:-1])) + REPLY_HEADER_TOKENS for chat in chats]
    replies = [[message for message in chat if message["role"] == "assistant"] for chat in chats]
    cells = [
        name,
        f"{count(render(chats[0][:1], tools)):,}",
        spread([len(steps) for steps in replies]),
        spread([count(render([reply]).removeprefix(REPLY_HEADER)[:-1]) for steps in replies for reply in steps]),
        spread(finals),
        spread([estimate / real - 1 for estimate, real in zip(estimates, finals, strict=True)], "+.0%"),
    ]
    return f"| {' | '.join(cells)} |"


def main(names: str = DEFAULT_SUITE) -> None:
    tokenizer = Tokenizer.from_file(hf_hub_download(TOKENIZER, "tokenizer.json"))

    def count(text: str) -> int:
        return len(tokenizer.encode(text, add_special_tokens=False).ids)

    suite, start = Suite(names), time.process_time()
    chats = [suite.task(number).reference_conversation() for number in range(suite.size)]
    print(f"{suite.size} tasks generated and played in {time.process_time() - start:.2f} s of CPU\n")
    print("| Family | Shared prefix | Steps | Reply | Final prompt | Error of the estimate |\n" + "|---" * 6 + "|")
    for index, family in enumerate(suite.families):
        print(family_row(family.name, family.toolbox.schemas, chats[index :: len(suite.families)], count))
    print("\nRanges are least / median / most. The estimate's error on other text:")
    for kind, text in OTHER_TEXT.items():
        print(f"  {kind}: {estimate_tokens(text) / count(text) - 1:+.0%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
