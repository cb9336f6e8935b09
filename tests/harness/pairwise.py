"""Chooses few combinations among which every pair of values meets."""

import itertools
import random

CANDIDATES = 50


def pairs_in(cell):
    return set(itertools.combinations(cell.items(), 2))


def cover(axes, impossible, needless=(), given=()):
    """Cells, each a value for every axis. None holds an `impossible` pair, or need a `needless`."""

    def is_possible(cell):
        return not any(pair.items() <= cell.items() for pair in impossible)

    unmet = [
        ((a, x), (b, y))
        for a, b in itertools.combinations(axes, 2)
        for x, y in itertools.product(axes[a], axes[b])
        if is_possible({a: x, b: y}) and {a: x, b: y} not in needless
    ]
    met = set().union(*map(pairs_in, given))
    unmet = [pair for pair in unmet if pair not in met]
    generator = random.Random(0)
    cells = list(given)
    while unmet:
        candidates = (
            {axis: generator.choice(values) for axis, values in axes.items()} | dict(unmet[0])
            for _ in range(CANDIDATES)
        )
        best = max(filter(is_possible, candidates), key=lambda c: len(pairs_in(c) & set(unmet)))
        cells.append(best)
        unmet = [pair for pair in unmet if pair not in pairs_in(best)]
    return cells
