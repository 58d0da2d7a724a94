"""NEO, PEA, ZeroSiam, MEMO and ASR against their authors' code, on one device and on four."""

import numpy as np
import pytest

from tests import toy
from tests.core.test_adaptation import build_shard_map_step
from tests.methods import further

SHARDED_CASES = ["pea_convolutional", "zerosiam_batch_norm"]


@pytest.mark.parametrize("name", [name for name in further.CASES if name not in SHARDED_CASES])
def test_padded_stream_matches_authors_code(name):
    (state, infos), expected = further.run_case(name), further.TRACES[name]
    toy.assert_close(infos.logits[infos.valid], expected["logits"])
    if "final" in expected:
        toy.assert_close(state.params, expected["final"])
    if "restarted" in expected:
        np.testing.assert_array_equal(infos.restarted, expected["restarted"])


@pytest.mark.parametrize("name", SHARDED_CASES)
def test_shard_map_matches_authors_code(name):
    """In the eighth batch, two of the devices hold only padding."""
    stream = further.get_stream(name)
    _, infos = toy.run_stream(further.init_case(name), *stream, build_shard_map_step())
    toy.assert_close(infos.logits[infos.valid], further.TRACES[name]["logits"])
