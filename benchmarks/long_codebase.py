"""Whether `codebase` under --context has the length that was asked for, and repeats itself as real code does.

python benchmarks/long_codebase.py [TOKENIZER ...]
"""

import sys
import sysconfig
import time
from pathlib import Path
from statistics import median

from loadgen import Load
from loadgen.workload.sources import make_workload
from loadgen.workload.suite.families import Suite
from loadgen.workload.tokens import split_estimated

TASKS = 8
SPANS = (4, 8, 16)


def repeated_share(text: str, span: int) -> float:
    """Of the runs of so many tokens, those that stood earlier in the text: what a lookup could draft."""
    tokens = split_estimated(text)
    runs = list(zip(*(tokens[start:] for start in range(span)), strict=False))
    return 1 - len(set(runs)) / len(runs)


def main(tokenizers: list[str]) -> None:
    print("| Tokenizer | --context | First prompt | Last prompt and reply: least/median/most |\n|---|--:|--:|--:|")
    for tokenizer in (None, *tokenizers):
        for context in (30_000, 100_000):
            workload = make_workload(Load(tasks="codebase", context=context, tokenizer=tokenizer))
            shapes = list(map(workload.shape, range(TASKS)))
            first, last = median(s.steps[0].prompt_tokens for s in shapes), [s.longest_context for s in shapes]
            sizes = f"{min(last):,}/{median(last):,.0f}/{max(last):,}"
            print(f"| {tokenizer or 'estimate'} | {context:,} | {first:,.0f} | {sizes} |")

    ours = Suite("codebase", context=100_000).task(0).task.prompt
    print(f"\n| Text | {' | '.join(f'Repeated {span}-grams' for span in SPANS)} |\n|---|{'--:|' * len(SPANS)}")
    texts = {"codebase": ours}
    for name, folder in (("asyncio", "stdlib"), ("aiohttp", "purelib"), ("prometheus_client", "purelib")):
        files = sorted(Path(sysconfig.get_path(folder), name).rglob("*.py"))
        texts[name] = "".join(file.read_text(encoding="utf-8") for file in files)[: len(ours)]
    for name, text in texts.items():
        print(f"| {name} | {' | '.join(f'{repeated_share(text, span):.0%}' for span in SPANS)} |")

    seconds = []
    for context in (None, 100_000):
        suite, start = Suite("codebase", seed=1, context=context), time.process_time()
        for task in map(suite.task, range(suite.size)):
            task.reference_conversation()
        seconds.append(time.process_time() - start)
    print(f"\nA task of 100,000 tokens takes {seconds[1] / seconds[0]:.1f} times as long to make as a short one.")


if __name__ == "__main__":
    main(sys.argv[1:])
