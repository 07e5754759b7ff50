"""R@k, mAP and mINP, from the ranks of each query's correct images. Equal scores rank in gallery order."""

from collections.abc import Iterable, Iterator

import numpy as np

SCORES_AT_ONCE = 2**24  # ICFG-PEDES's whole matrix would take 1.6 GB


def similarities(queries: np.ndarray, gallery: np.ndarray) -> Iterator[np.ndarray]:
    """Each query's scores against the gallery, given features of unit length."""
    step = max(1, SCORES_AT_ONCE // len(gallery))
    for start in range(0, len(queries), step):
        yield from queries[start : start + step] @ gallery.T


def match_ranks(scores: np.ndarray, matches: np.ndarray) -> np.ndarray:
    """The ranks, from 1 and ascending, of the gallery positions `matches`.

    A rank is a count of higher scores. That takes no argsort, and no look at scores below the lowest match.
    """
    own = scores[matches]
    ordered = np.sort(scores.compress(scores >= own.min()))
    at_most = np.searchsorted(ordered, own, side="right")
    ranks = len(ordered) - at_most + 1
    for tied in np.flatnonzero(at_most - np.searchsorted(ordered, own) > 1):
        ranks[tied] += np.count_nonzero(scores[: matches[tied]] == own[tied])
    return np.sort(ranks)


def score_queries(
    scores: Iterable[np.ndarray], query_ids: np.ndarray, gallery_ids: np.ndarray
) -> dict[str, np.ndarray]:
    """Each metric for each query, from 0 to 100. A query whose scores are not finite gets NaN."""
    results = np.full((len(query_ids), 5), np.nan)
    for result, row, identity in zip(results, scores, query_ids, strict=True):
        matches = np.flatnonzero(gallery_ids == identity)
        if not len(matches):
            raise ValueError(f"The gallery has no image of identity {identity}.")
        if np.isfinite(row).all():
            ranks = match_ranks(row, matches)
            precision = np.arange(1, len(ranks) + 1) / ranks
            result[:] = ranks[0] <= 1, ranks[0] <= 5, ranks[0] <= 10, precision.mean(), precision[-1]
    return dict(zip(["r1", "r5", "r10", "map", "minp"], 100 * results.T, strict=True))
