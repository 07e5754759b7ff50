import numpy as np
import pytest

from samestep.errors import UserError
from samestep.tasks.traffic.datasets import roads


def test_folds_roll_through_the_usual_test_period_and_never_look_ahead():
    usual, folds = roads(3, 4), [roads(3, 4, fold=number, folds=3) for number in range(3)]
    assert np.array_equal(np.concatenate([data.test.starts for data in folds]), usual.test.starts)
    for data in folds:
        starts = np.concatenate([data.train.starts, data.val.starts, data.test.starts])
        assert np.array_equal(starts, np.arange(len(starts))) and len(data.val) == len(usual.val)
        seen = data.train.series.values[: data.train.starts[-1] + 12]
        assert data.facts["network"]["mean"] == pytest.approx(np.nanmean(seen, dtype=np.float64))


def test_folds_need_a_test_period_and_a_number_within_their_count():
    with pytest.raises(UserError, match="Folds divide the test period"):
        roads(3, 4, fold=0, split=[0.8, 0.2, 0])
    with pytest.raises(UserError, match="fold=3 must be a whole number from 0 to 2"):
        roads(3, 4, fold=3, folds=3)
