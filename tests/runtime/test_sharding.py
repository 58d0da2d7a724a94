import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tecajax.runtime import sharding


@given(st.integers(1, 9), st.integers(0, 4))
def test_batch_is_padded_and_masked_to_a_multiple_of_the_device_count(
    use_all_devices, job_count, padding_count
):
    use_all_devices()
    batch = sharding.read_sharded_batch(
        lambda job: (np.full(2, job), -job), range(1, job_count + 1), job_count + padding_count
    )
    pairs, negated, mask = sharding.gather_to_host(batch)
    assert job_count + padding_count <= len(mask) < job_count + padding_count + jax.device_count()
    assert mask.tolist() == [row < job_count for row in range(len(mask))]
    expected = np.arange(1, len(mask) + 1) * mask
    assert pairs.T.tolist() == [expected.tolist()] * 2 and (negated == -expected).all()
    assert (
        len({shard.index[0].start for shard in batch[0].addressable_shards}) == jax.device_count()
    )
