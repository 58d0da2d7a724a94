"""`Tensor` against NumPy. It calls only array methods, so NumPy arrays stand in for JAX's."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tecajax.models.pytorch.tensor import CHANNELS_LAST, Tensor, align_tensors

FACTORS = st.lists(st.sampled_from([1, 2, 3]), min_size=1, max_size=6)


def draw_shape(data, factors):
    factors = data.draw(st.permutations(factors))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(factors)), max_size=4)))
    return [int(part.prod()) for part in np.split(np.array(factors), cuts)]


def draw_tensor(data, shape):
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    axes = data.draw(st.permutations(range(array.ndim)))
    return Tensor.from_array(array.transpose(axes), axes), array


@settings(max_examples=200)
@given(st.data(), FACTORS)
def test_permute_and_reshape_match_numpy(data, factors):
    tensor, expected = draw_tensor(data, draw_shape(data, factors))
    for _ in range(2):
        order, shape = data.draw(st.permutations(range(tensor.ndim))), draw_shape(data, factors)
        shape[data.draw(st.integers(0, len(shape) - 1))] = -1
        tensor, expected = tensor.permute(order), expected.transpose(order)
        tensor, expected = tensor.reshape(shape), expected.reshape(shape)
        np.testing.assert_array_equal(tensor.to_array(), expected, strict=True)


@given(st.data(), FACTORS)
def test_aligned_tensors_broadcast_as_in_numpy(data, shape):
    suffix = shape[data.draw(st.integers(0, len(shape))) :]
    other_shape = [data.draw(st.sampled_from([1, size])) for size in suffix]
    (first, a), (second, b) = draw_tensor(data, other_shape), draw_tensor(data, shape)
    (x, y), axes = align_tensors([first, second])
    np.testing.assert_array_equal(Tensor(x - 2 * y, axes).to_array(), a - 2 * b)


def test_tokens_and_maps_share_channels_last_memory():
    maps = np.zeros((2, 4, 5, 3))
    tokens = Tensor(maps, CHANNELS_LAST).reshape((2, 3, -1)).permute((0, 2, 1))
    assert tokens.axes == (0, 1, 2)
    restored = tokens.permute((0, 2, 1)).reshape((2, 3, 4, 5))
    assert restored.axes == CHANNELS_LAST
    assert np.shares_memory(restored.array, maps)
