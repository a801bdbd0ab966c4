"""Score the built-in graders on model-labelled replies, beside a naive grader, and time them on long replies.

Usage: python -m benchmarks.grading

The naive grader passes a reply that holds the right value, or every file name or code, anywhere. held_out_replies.jsonl
has replies in the styles of real models, and hard_replies.jsonl has rare hedges, retractions and digressions. Each was
held out only up to the commit that added it, so run this there for the published score. The model that wrote the rules
also wrote the replies.
"""

import time
from collections import Counter

from tests.tasks.replies import filled, read, wanted

LONG = {
    "prose": "The gateway logged 17 errors for mailer, which is not many. ",
    "labels": "Answer: 1\n",
    "one word": "a",
    "punctuation": "*",
}


def score(name: str) -> None:
    cases, agreed = read(name), Counter[tuple[str, bool]]()
    for case in cases:
        replies, solved = list(filled(case)), case["solved"]
        agreed["built-in", solved] += all(task.grade(reply) == solved for task, reply in replies)
        agreed["naive", solved] += all(all(each in reply for each in wanted(task)) == solved for task, reply in replies)
    right = sum(case["solved"] for case in cases)
    for grader in ("built-in", "naive"):
        passed, failed = agreed[grader, True], agreed[grader, False]
        print(f"{name}, {grader}: passes {passed} of {right} right, fails {failed} of {len(cases) - right} wrong")


def seconds(asks: str, unit: str, size: int) -> float:
    [(task, reply)] = filled({"asks": asks, "reply": unit * (size // len(unit)) + " {right}"})
    start = time.process_time()
    task.grade(reply)
    return time.process_time() - start


if __name__ == "__main__":
    score("family_replies.jsonl")
    score("held_out_replies.jsonl")
    score("hard_replies.jsonl")
    for kind, unit in LONG.items():
        for asks in ("requests", "service"):
            small, large = (seconds(asks, unit, size) for size in (100_000, 1_000_000))
            print(f"{kind}, {asks}: 1 MB takes {large:.2f} s, {large / small:.1f} times as long as 100 kB")
