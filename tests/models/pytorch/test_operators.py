import functools

import jax
import numpy as np
import pytest

import tecajax
from tecajax.models.pytorch.operators.registry import OPERATORS, find_operator_key
from tecajax.models.pytorch.state_dict import get_graph, to_state_dict

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:Using padding=.same")]

GROUPS = """
    arithmetic comparisons activations creation shapes indexing reductions pooling resizing layers
    normalization attention
""".split()  # noqa: SIM905


@functools.cache
def convert_group(name):
    import torch

    from tests.models.pytorch.operator_cases import Calls

    torch.manual_seed(0)
    module = Calls(name)
    return module, tecajax.from_torch(module, input_size=(6, 7))


@pytest.mark.parametrize("name", GROUPS)
def test_values_and_gradients_match_pytorch(name):
    import torch

    module, model = convert_group(name)
    generator = torch.Generator().manual_seed(1)
    images = torch.randn(4, 3, 6, 7, generator=generator, requires_grad=True)
    expected = module(images)
    cotangent = torch.randn(expected.shape, generator=generator)
    expected.backward(cotangent)

    @jax.jit
    def differentiate_model(params, pixels):
        output, pullback = jax.vjp(
            lambda p, x: model.with_params(p).apply(x).output, params, pixels
        )
        return output, *pullback(cotangent.numpy())

    pixels = images.detach().permute(0, 2, 3, 1).numpy()
    output, param_gradients, pixel_gradient = differentiate_model(model.params, pixels)
    assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)
    assert_close(output, expected.detach())
    assert_close(pixel_gradient, images.grad.permute(0, 2, 3, 1))
    gradients = to_state_dict(model.with_params(param_gradients))
    for key, parameter in module.named_parameters():
        assert_close(gradients[key], parameter.grad, err_msg=key)


def test_every_operator_has_a_case():
    graphs = [get_graph(convert_group(name)[1]) for name in GROUPS]
    covered = {find_operator_key(node) for graph in graphs for node in graph.nodes}
    assert sorted(OPERATORS.keys() - covered) == []
