"""Symbolic vectors, which are affine in the input and in earlier activations.

Running a model on one records a graph of activations, and `chain` lays that graph out in layers.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

import numpy as np
from scipy import sparse

Map = Any  # A NumPy array or a sparse SciPy array.


@dataclass(eq=False)
class Units:
    """The activations of the vector `source`, as in `Layer`, or with no source the input."""

    source: "Affine | None"
    leak: np.ndarray
    smooth: bool = False
    places: np.ndarray | None = None

    def __post_init__(self) -> None:
        below = self.source.terms if self.source else ()
        self.depth: int = 1 + max((units.depth for units in below), default=-1)

    def vector(self) -> "Affine":
        return Affine({self: None}, np.zeros(len(self.leak)))


@dataclass(frozen=True)
class Affine:
    """The vector `bias` + the sum of M h over the `terms` {h: M}. None is the identity."""

    terms: dict[Units, Map | None]
    bias: np.ndarray

    @property
    def size(self) -> int:
        return len(self.bias)

    def mapped(self, M: Map) -> "Affine":
        terms = {units: M if old is None else M @ old for units, old in self.terms.items()}
        return Affine(terms, M @ self.bias if self.bias.any() else np.zeros(M.shape[0]))

    def scaled(self, factor: np.ndarray | float) -> "Affine":
        factors = np.full(self.size, factor, float)
        terms: dict[Units, Map | None] = {}
        for units in self.terms:
            if isinstance(M := self.matrix(units), np.ndarray):
                terms[units] = factors[:, None] * M
            else:
                M = sparse.csr_array(M, copy=True)
                M.data *= factors.repeat(np.diff(M.indptr))
                terms[units] = M
        return Affine(terms, factors * self.bias)

    def shifted(self, offset: np.ndarray | float) -> "Affine":
        return Affine(self.terms, self.bias + offset)

    def gathered(self, index: np.ndarray) -> "Affine":
        """Return the entries at `index`, and zero where it is -1."""
        return self.mapped(rows_of(index.reshape(-1, 1), 1.0, self.size))

    def __add__(self, other: "Affine") -> "Affine":
        terms = self.terms | other.terms
        for units in terms:
            if units in self.terms and units in other.terms:
                terms[units] = self.matrix(units) + other.matrix(units)
        return Affine(terms, self.bias + other.bias)

    def __sub__(self, other: "Affine") -> "Affine":
        return self + other.scaled(-1.0)

    def matrix(self, units: Units) -> Map:
        M = self.terms[units]
        return sparse.eye_array(self.size, format="csr") if M is None else M


def rows_of(columns: np.ndarray, values: np.ndarray | float, width: int) -> sparse.csr_array:
    """Return the matrix whose rows have `values` in the `columns` along the last axis.

    The two are broadcast together, and a column of -1 is padding.
    """
    data = np.where(columns < 0, 0.0, values)
    kind = np.int32 if max(data.size, width) < 2**31 else np.int64
    indices = np.empty(data.shape, kind)
    indices[...] = np.maximum(columns, 0)
    starts = np.arange(0, data.size + 1, data.shape[-1], dtype=kind)
    M = sparse.csr_array((data.ravel(), indices.ravel(), starts), (len(starts) - 1, width))
    M.eliminate_zeros()
    return M


@dataclass(frozen=True)
class Level:
    """One layer of the chain, on the host. The fields are those of `Layer`."""

    weight: Map
    bias: np.ndarray
    leak: np.ndarray
    smooth: np.ndarray
    places: np.ndarray | None


def chain(start: Units, output: Affine) -> list[Level]:
    """Lay the graph from `start` to `output` out in layers, each of which reads only the last.

    An activation that is needed further on is carried there by neurons with a leak of 1.
    """
    end = Units(output, np.ones(output.size))
    graph, waiting = {end: None}, [end]
    while waiting:
        source = waiting.pop().source
        waiting += (
            new := [units for units in source.terms if units not in graph] if source else []
        )
        graph |= dict.fromkeys(new)
    order = sorted(graph, key=lambda units: units.depth)
    sources = {units: units.source for units in order if units.source}
    if all(len(source.terms) == 1 for source in sources.values()):
        return [
            Level(z.matrix(*z.terms), z.bias, h.leak, np.full(z.size, h.smooth), h.places)
            for h, z in sources.items()
        ]

    needed = {units: np.zeros(len(units.leak), int) for units in order}  # Up to which depth.
    needed[end][:] = end.depth + 1
    for units, source in reversed(sources.items()):
        for below in source.terms:
            read = abs(source.matrix(below)).T @ (needed[units] > 0) != 0
            read[0] = True  # No layer may be empty.
            needed[below][read] = np.maximum(needed[below][read], units.depth)

    levels, members = [], {start: np.arange(len(start.leak))}
    for depth in range(1, end.depth + 1):
        lookup = _lookup(members)
        members = {h: np.flatnonzero(needed[h] > depth) for h in order if h.depth <= depth}
        members = {units: index for units, index in members.items() if len(index)}
        levels.append(_stacked([_level(*member, depth, lookup) for member in members.items()]))
    return levels


def _lookup(members: dict[Units, np.ndarray]) -> dict[Units, Map]:
    """Return the matrices that pick each group of activations out of the layer of `members`."""
    width, start, found = sum(map(len, members.values())), 0, {}
    for units, index in members.items():
        columns = np.full((len(units.leak), 1), -1)
        columns[index, 0] = start + np.arange(len(index))
        found[units], start = rows_of(columns, 1.0, width), start + len(index)
    return found


def _level(units: Units, index: np.ndarray, depth: int, lookup: dict[Units, Map]) -> Level:
    born = units.depth == depth
    z = (units.source if born and units.source else units.vector()).gathered(index)
    weight = reduce(add, (z.matrix(below) @ lookup[below] for below in z.terms))
    leak = units.leak[index] if born else np.ones(len(index))
    places = np.zeros((len(index), 2), int) if units.places is None else units.places[index]
    return Level(weight, z.bias, leak, np.full(len(index), born and units.smooth), places)


def _stacked(parts: Sequence[Level]) -> Level:
    weight = sparse.vstack([sparse.csr_array(part.weight) for part in parts], format="csr")
    fields = zip(*((p.bias, p.leak, p.smooth, p.places) for p in parts), strict=True)
    return Level(weight, *map(np.concatenate, fields))
