"""Sets of small numbers as the bits of one integer, which Python joins and compares thirty at a time."""


def span(first: int, end: int) -> int:
    return (1 << end) - (1 << first) if first < end else 0


def without(members: int, others: int) -> int:
    """`members & ~others`, which is slower since it goes through a negative number."""
    return members ^ (members & others) if others else members


def highest(members: int, count: int) -> int:
    """So many of them, from the top."""
    low, high = 0, members.bit_length() - count
    if (members >> high).bit_count() == count:  # they mostly have no gaps
        low = high
    while low < high:
        middle = (low + high + 1) // 2
        if (members >> middle).bit_count() >= count:
            low = middle
        else:
            high = middle - 1
    return members >> low << low


def lowest(members: int, count: int) -> int:
    return members ^ highest(members, members.bit_count() - count)


def stretches(members: int) -> list[range]:
    """The unbroken stretches among them, from the top."""
    found = []
    while members:
        end = members.bit_length()
        first = (members ^ span(0, end)).bit_length()
        found.append(range(first, end))
        members &= span(0, first)
    return found
