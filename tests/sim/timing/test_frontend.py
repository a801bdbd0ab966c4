from types import SimpleNamespace

import pytest

from loadgen.sim.timing import frontend
from loadgen.sim.timing.frontend import Frontend, request_seconds
from loadgen.sim.timing.terms import Terms

TERMS = Terms(request_s=0.010, handling_s=0.002, tokenize_s=1e-6, chunk_s=0.001)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(frontend, "JITTER", 0)
    return Frontend(SimpleNamespace(frontend_s=lambda tokens: request_seconds(tokens, TERMS)), 0, TERMS)


def test_requests_take_turns_at_the_tokeniser_and_wait_side_by_side(server):
    arrivals = [server.receive(sent_s, 8000) for sent_s in (0, 0, 0, 1)]
    assert arrivals == pytest.approx([0.020, 0.030, 0.040, 1.020])


def test_a_reply_waits_for_the_chunks_of_the_other_streams_and_overtakes_none(server):
    for _ in range(3):
        server.receive(0, 1)
    replies = [server.deliver(SimpleNamespace(first_token_s=1, end_s=end_s)) for end_s in (2, 2, 3)]
    assert [time_s for reply in replies for time_s in reply] == pytest.approx(
        [1.003, 2.003, 1.002, 2.003, 1.001, 3.001]
    )
