"""Gives casts to the GEMMs that they serve, by the order of their launches."""

import numpy as np
from numpy.typing import NDArray

from fp4audit.readers.trace import ABSENT, Column, Kernels


def owners_of_casts(
    kernels: Kernels, gemms: Column, others: Column, casts: Column, follows: NDArray[np.bool_]
) -> Column:
    """For each cast, the index in `gemms` of the next GEMM on its thread, or ABSENT.

    A cast that `follows`, such as the removal of padding, belongs to the GEMM before it. `others`
    keep their casts to themselves, as attention does.
    """
    events = np.concatenate([gemms, others, casts])
    first_cast = len(gemms) + len(others)
    found = np.full(len(casts), ABSENT, dtype=np.int64)
    if not len(gemms):
        return found
    # Launch order on each thread; within the replay of a graph, the order of its capture.
    thread = kernels.origin_thread[events]
    order = np.lexsort((kernels.origin_time[events], kernels.launched[events], thread))
    is_owner = order < first_cast
    owners, in_order = order[is_owner], order[~is_owner]
    nth: Column = np.cumsum(is_owner)[~is_owner] - follows[in_order - first_cast]
    owner = owners.take(nth, mode="clip")
    is_owned = (nth >= 0) & (nth < len(owners)) & (owner < len(gemms))
    is_owned &= (thread[owner] == thread[in_order]) & (thread[owner] != ABSENT)
    found[in_order - first_cast] = np.where(is_owned, owner, ABSENT)
    return found
