import numpy as np
import pytest

from samestep.tasks.retrieval import metrics


def test_metrics_are_irras(reference):
    case = reference["metrics"]
    ours = metrics.score_queries(*(np.array(case[name]) for name in ("sim", "query_pids", "gallery_pids")))
    for name in ("R1", "R5", "R10", "mAP", "mINP"):
        assert ours[name.lower()].mean() == pytest.approx(case[name], rel=1e-6)


@pytest.mark.parametrize("levels", [1, 3, 10**6], ids=["collapsed", "ties", "distinct"])
@pytest.mark.parametrize("size", [1, 7, 60])
def test_metrics_equal_those_of_a_stable_sort(levels, size):
    rng = np.random.default_rng(0)
    gallery = rng.integers(8, size=size)
    queries, scores = rng.choice(gallery, 30), rng.integers(levels, size=(30, size)).astype(np.float32)
    ours = metrics.score_queries(scores, queries, gallery)
    for q, identity in enumerate(queries):
        order = np.argsort(-scores[q], kind="stable")
        ranks = [rank for rank, image in enumerate(order, 1) if gallery[image] == identity]
        average_precision = np.mean([m / rank for m, rank in enumerate(ranks, 1)])
        expected = [ranks[0] <= 1, ranks[0] <= 5, ranks[0] <= 10, average_precision, len(ranks) / ranks[-1]]
        assert [values[q] / 100 for values in ours.values()] == pytest.approx(list(map(float, expected)))


def test_chunks_cover_every_query(monkeypatch):
    monkeypatch.setattr(metrics, "SCORES_AT_ONCE", 20)
    queries, gallery = np.arange(22.0).reshape(11, 2), np.arange(12.0).reshape(6, 2)
    assert np.array_equal(list(metrics.similarities(queries, gallery)), queries @ gallery.T)


def test_a_diverged_model_gets_no_score():
    ours = metrics.score_queries(np.full((2, 2), np.nan), np.arange(2), np.arange(2))
    assert np.isnan(list(ours.values())).all()
