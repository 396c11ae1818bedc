"""Lists of ranks as text, for messages and for the table of communicators."""

from collections.abc import Iterator, Sequence
from itertools import groupby

_NAMED_RANKS = 4


def name_ranks(ranks: Sequence[int]) -> str:
    """Format a list of ranks for a message, abbreviating a long one.

    >>> name_ranks([3]), name_ranks(range(10))
    ('rank 3', 'ranks 0, 1, 2, 3 and 6 more')
    """
    more = f" and {len(ranks) - _NAMED_RANKS} more" if ranks[_NAMED_RANKS:] else ""
    return f"{'ranks' if ranks[1:] else 'rank'} {', '.join(map(str, ranks[:_NAMED_RANKS]))}{more}"


def describe_ranks(ranks: list[int]) -> str:
    """List ranks in their order, with ranges for consecutive ones and "?" for unknown ones.

    >>> describe_ranks([4, 5, 6, 0, -1])
    '4-6,0,?'
    """

    def pieces() -> Iterator[str]:
        for _, pairs in groupby(enumerate(ranks), lambda pair: (pair[1] - pair[0], pair[1] < 0)):
            first, *others = (rank for _, rank in pairs)
            yield "?" if first < 0 else f"{first}-{others[-1]}" if others else str(first)

    return ",".join(pieces())


def ranks_in(text: str) -> list[int]:
    """Return the known ranks in a communicator's list of members.

    >>> ranks_in("4-6,0|?,2")
    [4, 5, 6, 0, 2]
    """
    runs = (piece.split("-") for piece in text.replace("|", ",").split(",") if piece.strip("?"))
    return [rank for run in runs for rank in range(int(run[0]), int(run[-1]) + 1)]
