"""Orders of corruptions and of domains, and the label-correlated image order of PTTA."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from tecajax.data.corruptions import STANDARD

# CoTTA's ten orders, as 1-based positions in `STANDARD`.
DIVERSE_ORDERS = [
    [STANDARD[position - 1] for position in order]
    for order in (
        (11, 14, 1, 6, 7, 5, 3, 15, 4, 13, 2, 9, 8, 10, 12),
        (15, 2, 7, 9, 12, 10, 4, 13, 1, 11, 5, 3, 14, 8, 6),
        (12, 4, 1, 2, 8, 9, 5, 7, 13, 15, 14, 11, 3, 6, 10),
        (2, 10, 5, 14, 8, 13, 11, 3, 4, 9, 12, 1, 6, 15, 7),
        (14, 5, 7, 8, 10, 3, 11, 6, 9, 15, 1, 2, 12, 4, 13),
        (6, 8, 10, 2, 4, 12, 7, 11, 9, 13, 5, 1, 14, 15, 3),
        (9, 3, 15, 12, 7, 5, 14, 8, 4, 6, 11, 13, 2, 10, 1),
        (5, 7, 3, 10, 8, 15, 1, 9, 2, 11, 12, 6, 14, 4, 13),
        (4, 6, 7, 2, 1, 5, 15, 10, 12, 14, 9, 8, 11, 13, 3),
        (12, 1, 4, 7, 9, 5, 15, 10, 14, 13, 2, 3, 8, 6, 11),
    )
]
PTTA_ORDER = DIVERSE_ORDERS[5]
_MAX_SLOT_COUNT = 100


def sample_domain_orders(domains: Sequence[str]) -> list[list[str]]:
    """Returns ten distinct orders of the distinct `domains`, or all orders if there are fewer.

    The first is the given order. Like `DIVERSE_ORDERS`, the result does not depend on a seed.

    Example:
      >>> sample_domain_orders(["day", "night"])
      [['day', 'night'], ['night', 'day']]
    """
    orders, rng = [list(dict.fromkeys(domains))], np.random.default_rng(0)
    while len(orders) < min(len(DIVERSE_ORDERS), math.factorial(len(orders[0]))):
        order = [orders[0][index] for index in rng.permutation(len(orders[0]))]
        if order not in orders:
            orders.append(order)
    return orders


def sample_dirichlet_order(
    rng: np.random.Generator, labels: np.ndarray, classes: Iterable[int], concentration: float
) -> np.ndarray:
    """Returns the indices of the images of `classes`, in a label-correlated order.

    Each class is split over time slots in Dirichlet-distributed fractions. Within a slot, the
    classes' chunks stay contiguous and are shuffled.

    Args:
      rng: The source of randomness.
      labels: The integer label of each image.
      classes: The labels to include.
      concentration: The positive Dirichlet parameter. Lower values give longer runs of one label.

    Reference: Yuan et al., "Robust Test-Time Adaptation in Dynamic Scenarios", CVPR 2023.
    """
    slot_count = min(len(np.unique(labels)), _MAX_SLOT_COUNT)
    chunks = []
    for label in classes:
        indices = np.flatnonzero(labels == label)
        fractions = rng.dirichlet(np.full(slot_count, concentration))
        chunks.append(np.split(indices, (len(indices) * fractions.cumsum()[:-1]).astype(int)))
    order = [chunks[i][slot] for slot in range(slot_count) for i in rng.permutation(len(chunks))]
    return np.concatenate(order)
