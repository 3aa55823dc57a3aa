import numpy as np
import pytest
from helpers import SMALL

import transformer as tj
from train.tasks.custom_batches import CustomDataset, checked_batch


def test_a_batch_of_another_size_is_named_with_its_step_and_both_sizes():
    def batches(step):
        return dict.fromkeys(("tokens", "targets"), np.ones((4 if step < 7 else 3, 5), np.int32))

    dataset = CustomDataset(None, batches, batches(0), None, SMALL)
    assert dataset.rows(0, 4, 6, np.arange(4))["tokens"].shape == (4, 5)
    with pytest.raises(tj.UserError, match="Step 7 has a batch size of 3, but step 0 had 4"):
        dataset.rows(0, 4, 7, np.arange(4))


def test_arrays_that_disagree_are_listed():
    with pytest.raises(tj.UserError, match=r"same first axis.*Step 0 has the shapes {'a': \(2,\), 'b': \(3,\)}"):
        checked_batch({"a": np.ones(2), "b": np.ones(3)}, "Step 0", SMALL)
