"""Stand-ins for what the study did not publish: its tasks, and how often its drafts passed.

The sizes, and the order of the tasks, were fitted to the speed and reuse of two agent rows, with the others in view.
The draft rates were fitted to its short prompts.
"""

from math import exp
from random import Random
from statistics import NormalDist

import numpy as np

from benchmarks.rtx4090.published import TASKS
from loadgen.core.shape import StepSize, TaskShape, growing_task

DRAFT_RATES = {"mtp": (0.729, 0.571, 0.446), "ngram": (0.077, 0.046, 0.028), None: ()}

PREFIX_TOKENS, QUESTION_TOKENS, RESULT_TOKENS, REPLY_TOKENS, STEPS = (
    382.26733,
    522.40277,
    39.047116,
    29.363452,
    10.190748,
)
FAMILY_SPREAD, TASK_SPREAD, RESULT_SPREAD = 0.90987639, 0.14591169, 0.76814069  # of the logarithms of sizes

# Assumed, not fitted.
FAMILIES = 6
REPLY_SPREAD = 0.4
LONGEST_TASK = 8000  # every task fits the shortest context that the study used


def agent_tasks() -> list[TaskShape]:
    """A family at a time, the smallest first. Families differ in the size of their questions and results."""
    return [_task(number) for number in range(TASKS)]


def _task(number: int) -> TaskShape:
    rng, family = Random(number), number * FAMILIES // TASKS
    size = exp(FAMILY_SPREAD * NormalDist().inv_cdf((family + 0.5) / FAMILIES))
    steps = max(2, round(STEPS * (1 + 1.25 * TASK_SPREAD * rng.uniform(-1, 1))))
    said, added = np.array([(rng.gauss(), rng.gauss()) for _ in range(steps)]).T
    replies = np.ceil(REPLY_TOKENS * np.exp(REPLY_SPREAD * said))
    question = QUESTION_TOKENS * exp(TASK_SPREAD * added[0])
    news = size * np.array([question, *RESULT_TOKENS * np.exp(RESULT_SPREAD * added[1:])])
    news *= np.clip((LONGEST_TASK - PREFIX_TOKENS - replies.sum()) / news.sum(), 0, 1)
    prompts = PREFIX_TOKENS + np.cumsum(news + np.append(0, replies[:-1]))
    sizes = (StepSize(int(prompt), int(reply)) for prompt, reply in zip(prompts, replies, strict=True))
    return growing_task(number, family, int(PREFIX_TOKENS), sizes)


def plain_tasks(streams: int) -> list[TaskShape]:
    """Assumed: 64 tokens in and 200 out."""
    return [growing_task(number, "plain", 0, [StepSize(64, 200)]) for number in range(max(16, 4 * streams))]
