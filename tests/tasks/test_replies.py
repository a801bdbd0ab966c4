"""Final replies in the styles of real models. All are model-written and model-labelled."""

import re
from decimal import Decimal

import pytest
from loadgen.tasks.grading import gives_name, gives_number, reports_all

from loadgen import final_answer
from tests.tasks import replies

CASES = replies.read("replies.jsonl") + replies.read("more_replies.jsonl")
MISSED = pytest.mark.xfail(strict=True, reason="without a label, only the meaning of the prose tells the answer")
FAMILY_CASES = [
    pytest.param(case, id=f"{name}-{line}", marks=[MISSED] if case.get("known_miss") else [])
    for name in ("family", "held_out", "hard")
    for line, case in enumerate(replies.read(f"{name}_replies.jsonl"), 1)
]


@pytest.mark.parametrize("case", FAMILY_CASES)
def test_a_family_grades_a_reply_as_labelled(case):
    for task, reply in replies.filled(case):
        assert task.grade(reply) == case["solved"], reply


@pytest.mark.parametrize("case", replies.read("replies.jsonl"), ids=lambda case: case["why"])
def test_every_kind_of_question_is_graded_alike(case):
    for task, reply in replies.filled(case | {"asks": "any"}):
        assert task.grade(reply) == case["solved"], reply


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["why"])
def test_a_reply_is_graded_as_labelled(case):
    def filled(right, wrong):
        return case["reply"].replace("{right}", right).replace("{wrong}", wrong)

    for right, wrong in [("8", "15"), ("1,234.50", "987.25")] * (case.get("only") != "name"):
        assert gives_number(filled(right, wrong), Decimal(right.replace(",", "")), "How many?") == case["solved"]
    for names in [("ledger-2", "ledger-1"), ("Chloe Costa", "Omar Jensen")] * (case.get("only") != "number"):
        assert gives_name(filled(*names), names[0], names, "Which?") == case["solved"]


@pytest.mark.parametrize(
    "written",
    ["1.234,50 €", "1 234,50", "1'234.50", "123\uff14.5", "\\boxed{\\$1{,}234.50}", "1234.50USD"],
)
def test_a_number_may_be_written_as_other_countries_do(written):
    assert gives_number(f"Answer: {written}", Decimal("1234.5"), "")


@pytest.mark.parametrize(
    "reply",
    [
        "42",
        "**Answer:** `42`.",
        "<think>Answer: 7</think>\r\n## Final answer\r\n\r\n**42**",
        "So $$\\boxed{42}$$",
        '```json\n{"steps": 7, "answer": 42}\n```',
        "Answer: 42. That took 3 steps.",
    ],
)
def test_a_users_family_gets_the_bare_value(reply):
    assert final_answer(reply) == "42"


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("It is 42, not 7.", "42"),
        ("Answer: 42\n\nHowever, the logs are short.", "42"),
        ("Answer: 7\n\nWait, it is 42.", "42"),
        ("Answer: 42 or 7", ""),
        ("Answer: 42\n\nIt could also be 7.", ""),
    ],
)
def test_a_users_family_can_ask_for_the_one_value(reply, answer):
    assert final_answer(reply, values=re.compile(r"\d+").findall) == answer


@pytest.mark.parametrize(
    ("reply", "reported"),
    [
        ("I was not able to cancel it (CF-1).\n\n```\nCF-2\n```\nAnswer: done. Let me know if I can help!", True),
        ("Refunded: CF-1 and CF-2. I'll look into anything else that you need.", True),
        ("<think>CF-1, CF-2</think>All done.", False),
        ('<tool_call>{"name": "note", "arguments": {"text": "CF-1 CF-2"}}</tool_call>', False),
        ('<tool_response>["CF-1", "CF-2"]</tool_response>', False),
    ],
)
def test_a_report_is_all_that_is_said_to_the_user(reply, reported):
    assert reports_all(reply, ["CF-1", "CF-2"]) == reported
