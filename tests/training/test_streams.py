import numpy as np
import pytest

import tecajax
from tecajax.data.image_set import Example, ImageSet
from tecajax.training.loop import TrainingConfig
from tecajax.training.pairs import TrainingPairSampler
from tecajax.training.restoration import LossWeights
from tecajax.training.streams import build_stream_objective


@pytest.mark.parametrize("name", ["prime", "noise2net"])
def test_second_half_of_a_batch_shares_one_augmentation(name):
    uniform = Example(np.full((80, 80, 3), (60, 120, 200), np.uint8), "")  # All crops are equal.
    images = ImageSet("uniform", ["a"], ("",), lambda _: uniform, lambda _: "")
    sampler = TrainingPairSampler([name], size=96, crop=16, zoom=1.4, aligned=True)
    config, partner = TrainingConfig(steps=2, batch_size=6, lr=1), tecajax.load_classifier("demo")
    prepare_row = build_stream_objective(
        images, sampler, partner, LossWeights(1, 1, 0), config
    ).prepare_row

    def collect_augmented(step, rows):
        pairs = (prepare_row(np.random.default_rng((step, row)), "a", row, step) for row in rows)
        return {augmented.tobytes() for _, augmented in pairs}

    assert len(collect_augmented(0, range(3))) == 3
    assert len(collect_augmented(0, range(3, 6))) == len(collect_augmented(1, range(3, 6))) == 1
    assert collect_augmented(0, [3]) != collect_augmented(1, [3])
