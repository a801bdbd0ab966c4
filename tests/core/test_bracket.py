import pytest

from loadgen.core.bracket import Bracket


def search(bracket, limit):
    tried = []
    return bracket.find(lambda value: tried.append(value) or value <= limit), tried


@pytest.mark.parametrize("guess", [None, 0, 1, 7, 40, 1000])
@pytest.mark.parametrize("stride", [0.03, 1])
def test_it_finds_every_limit_and_tries_nothing_twice_or_out_of_range(guess, stride):
    for limit in range(43):
        found, tried = search(Bracket(1, 40, guess, stride), limit)
        assert found == (min(limit, 40) or None)
        assert len(set(tried)) == len(tried) <= 12 and set(tried) <= set(range(1, 41))


def test_a_good_guess_takes_two_tries():
    assert search(Bracket(1, 10**6, guess=1000, stride=0.02, close_enough=0.03), 1010) == (1000, [1000, 1020])


def test_it_doubles_and_then_halves_the_gap():
    assert search(Bracket(1, 1000, guess=2), 11) == (11, [2, 4, 8, 16, 12, 10, 11])


def test_it_starts_from_what_is_known():
    bracket = Bracket(1, 1000, guess=2)
    for value in (64, 8, 32, 4):
        bracket.tell(value, value <= 11)
    assert bracket.next_try() == 20
