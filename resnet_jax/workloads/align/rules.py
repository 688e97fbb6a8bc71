"""How a microRNA scores against a UTR, and the plain loop that defines its sites.

A position counts from the microRNA's 5' end, and a place from the UTR's. Both start at 1. The two
strands pair in opposite directions, so the positions fall as the places rise.
"""

from typing import NamedTuple

LONGEST_QUERY = 32
THRESHOLD = 140
GAP_OPEN, GAP_EXTEND = 9, 4
SEED, SEED_WEIGHT = range(2, 9), 4
REACH = 6
"""A site suppresses the weaker ones that end within so many diagonals of it."""

_PAIRS = {"AU": 5, "UA": 5, "CG": 5, "GC": 5, "GU": 1, "UG": 1}


class Site(NamedTuple):
    score: int
    target_start: int
    target_end: int
    query_start: int
    query_end: int


def weight(position: int) -> int:
    return SEED_WEIGHT if position in SEED else 1


def pair_score(query: str, position: int, base: str) -> int:
    if position == 1 or position > len(query) - 2:
        return 0
    pair = query[position - 1] + base
    return weight(position) * (-1 if "N" in pair else _PAIRS.get(pair, -3))


def reference(query: str, target: str) -> list[Site]:
    """In the order of their diagonals.

    An alignment is `(score, -bases of the UTR, -bases of the microRNA)`, so that of two with one
    score the shorter is the better. After that the lower position wins, and then the lower place.
    """
    empty, none, size = (0, 0, 0), (-(10**9), 0, 0), len(target) + 1

    def longer(alignment: tuple[int, ...], score: int, utr: int, mirna: int) -> tuple[int, ...]:
        return alignment[0] + score, alignment[1] - utr, alignment[2] - mirna

    paired: list[tuple[int, ...]] = [empty] * size
    mirna_unpaired: list[tuple[int, ...]] = [none] * size
    best, ends = list(paired), []
    for position in range(len(query), 0, -1):
        opening, extending = -GAP_OPEN * weight(position), -GAP_EXTEND * weight(position)
        scores = {base: pair_score(query, position, base) for base in "ACGUN"}
        before = best[0]
        utr_unpaired: tuple[int, ...] = none
        for place, base in enumerate(target, start=1):
            utr_unpaired = max(
                longer(paired[place - 1], opening, 1, 0), longer(utr_unpaired, extending, 1, 0)
            )
            # Until they are written, `paired[place]` and the others are of the position before.
            mirna_unpaired[place] = (
                none
                if position in SEED
                else max(
                    longer(paired[place], opening, 0, 1),
                    longer(mirna_unpaired[place], extending, 0, 1),
                )
            )
            paired[place] = max(longer(before, scores[base], 1, 1), empty)
            end = max(paired[place], mirna_unpaired[place])
            before, best[place] = best[place], max(end, utr_unpaired)
            if end[0] >= THRESHOLD:
                ends.append((*end, -position, -place))

    sites: dict[int, Site] = {}
    for score, *negated in sorted(ends, reverse=True):
        utr, mirna, position, place = (-number for number in negated)
        diagonal = place + position
        if not any(diagonal + step in sites for step in range(-REACH, REACH + 1)):
            sites[diagonal] = Site(score, place - utr + 1, place, position, position + mirna - 1)
    return [sites[diagonal] for diagonal in sorted(sites)]
