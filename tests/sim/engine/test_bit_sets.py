from hypothesis import given, settings
from hypothesis import strategies as st

from loadgen.sim.engine.bit_sets import highest, lowest, stretches, without

members = st.sets(st.integers(0, 100))


def bits(numbers):
    return sum(1 << number for number in numbers)


@settings(derandomize=True, deadline=None)
@given(members, members, st.integers(0, 100))
def test_they_behave_as_sets_do(numbers, others, count):
    count = min(count, len(numbers))
    assert without(bits(numbers), bits(others)) == bits(numbers - others)
    assert lowest(bits(numbers), count) == bits(sorted(numbers)[:count])
    assert highest(bits(numbers), count) == bits(sorted(numbers, reverse=True)[:count])
    found = stretches(bits(numbers))
    assert [number for stretch in reversed(found) for number in stretch] == sorted(numbers)
    assert not any(stretch.stop in numbers for stretch in found)
