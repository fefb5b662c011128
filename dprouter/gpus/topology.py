"""Which cards belong in one tensor-parallel group."""

from collections.abc import Sequence
from itertools import combinations

from dprouter.gpus.inventory import Gpu, Inventory

Group = tuple[Gpu, ...]


def closest_group(inventory: Inventory, gpus: Sequence[Gpu], size: int) -> Group | None:
    """The best-connected `size` of `gpus`, the earliest on a tie; None if there are too few.

    A group is as slow as its worst link. Growing one from each card finds the islands and trees
    that real machines are made of, without trying every subset.
    """

    def spread(group: Sequence[Gpu]) -> tuple[int, int, int]:
        links = [inventory.distance(a, b) for a, b in combinations(group, 2)]
        return sum(bool(gpu.error) for gpu in group), max(links, default=0), sum(links)

    def grow(seed: Gpu) -> Group:
        group: Group = (seed,)
        while len(group) < size:
            group = min(((*group, gpu) for gpu in gpus if gpu not in group), key=spread)
        return tuple(gpu for gpu in gpus if gpu in group)

    return min(map(grow, gpus), key=spread) if len(gpus) >= size else None


def partition(inventory: Inventory, gpus: Sequence[Gpu], size: int) -> list[Group]:
    """As many disjoint groups as `gpus` make, in the order of their first cards."""
    left = list(gpus)
    groups = []
    while group := closest_group(inventory, left, size):
        groups.append(group)
        left = [gpu for gpu in left if gpu not in group]
    return sorted(groups, key=lambda group: gpus.index(group[0]))
