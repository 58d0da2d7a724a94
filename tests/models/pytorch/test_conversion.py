import copy
import json
import zipfile

import jax
import numpy as np
import optax
import pytest

import tecajax
from tecajax.models.pytorch.conversion import from_pt2
from tecajax.models.pytorch.state_dict import to_state_dict

pytestmark = pytest.mark.torch

PIXELS = np.random.default_rng(0).random((3, 8, 8, 3), np.float32)


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


@pytest.fixture
def modules(torch):
    from tests.models.pytorch import modules

    return modules


@pytest.mark.parametrize(
    ("name", "layer_type", "rate"),
    [
        ("test_efficientnet", "BatchNorm", 0.1),
        ("test_convnext", "LayerNorm", 1.0),
        ("test_efficientnet_gn", "GroupNorm", 0.1),
    ],
)
def test_three_tent_steps_match_pytorch(torch, name, layer_type, rate):
    import timm

    from benchmarks.architectures import randomize_weights

    module, batches = timm.create_model(name, num_classes=10), torch.rand(4, 6, 3, 64, 64)
    randomize_weights(module, batches[0])
    model = tecajax.from_torch(module, input_size=64)
    assert {kind for _, kind in model.network.layers} == {layer_type, "Conv", "Dense"}
    state = tecajax.init(tecajax.methods.tent(optimizer=optax.sgd(rate, momentum=0.9)), model)

    norm_types = torch.nn.BatchNorm2d | torch.nn.LayerNorm | torch.nn.GroupNorm
    norms = torch.nn.ModuleList(x for x in module.modules() if isinstance(x, norm_types)).train()
    optimizer = torch.optim.SGD(norms.parameters(), rate, momentum=0.9)
    source = copy.deepcopy(module)
    for images in batches:  # The last batch shows the effect of the third step.
        expected = module(images)
        optimizer.zero_grad()
        torch.distributions.Categorical(logits=expected).entropy().mean().backward()
        optimizer.step()
        state, info = tecajax.adapt_step(state, images.permute(0, 2, 3, 1).numpy())
        np.testing.assert_allclose(info.logits, expected.detach(), atol=1e-3)
    assert (source(images) - expected).abs().max() > 1e-2


def test_transformers_swin_matches_pytorch(torch):
    import transformers

    from benchmarks.architectures import TOLERANCE, compute_conversion_error

    sizes = {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2]}
    config = transformers.SwinConfig(window_size=4, num_labels=5, **sizes)
    module = transformers.SwinForImageClassification(config)
    assert compute_conversion_error(module, 32) < TOLERANCE


@pytest.mark.parametrize("wrapper", ["none", "bfloat16", "compiled", "parallel"])
def test_module_is_unchanged_and_its_state_dict_is_recovered(torch, modules, wrapper):
    module = modules.Hybrid()
    module.blocks[1].pointwise = module.blocks[0].pointwise
    module.stem.eval()
    wrappers = {"bfloat16": torch.nn.Module.bfloat16, "compiled": torch.compile}
    module = (wrappers | {"parallel": torch.nn.DataParallel}).get(wrapper, lambda x: x)(module)
    expected = copy.deepcopy(module.state_dict())
    modes = [submodule.training for submodule in module.modules()]

    recovered = to_state_dict(tecajax.from_torch(module, input_size=8))
    assert modes == [submodule.training for submodule in module.modules()]
    torch.testing.assert_close(module.state_dict(), expected, rtol=0, atol=0)
    assert recovered.keys() == expected.keys()
    for key, tensor in expected.items():
        assert f"torch.{recovered[key].dtype}" == str(tensor.dtype)
        np.testing.assert_array_equal(recovered[key].astype(float), tensor.double(), strict=True)


def test_one_channel_model_with_one_logit_takes_rgb(modules):
    module = modules.Hybrid(channel_count=1, logit_count=1)
    model = tecajax.from_torch(module, input_size=8, mean=0.5, std=0.5)
    luma = PIXELS @ np.float32([[0.299], [0.587], [0.114]])
    expected = np.pad(modules.compute_logits(module, 2 * luma - 1), ((0, 0), (1, 0)))
    np.testing.assert_allclose(model(PIXELS), expected, atol=1e-5)
    np.testing.assert_allclose(model(luma), expected, atol=1e-5)
    with pytest.raises(tecajax.InputError, match="give mean and std as one number"):
        tecajax.from_torch(module, input_size=8, mean=(0.4, 0.5, 0.6))


def modify_view(x):
    y = x * 2
    y[:, :1].relu_()
    y[:, 1, 2:] = 0.5
    return y


def test_in_place_writes_to_views_and_decomposable_operators_convert(torch, modules):
    layers = torch.nn.BatchNorm2d(3), modules.Lambda(modify_view), torch.nn.Softsign()
    module = modules.append_head(*layers, torch.nn.ChannelShuffle(3), torch.nn.Hardshrink())
    model = tecajax.from_torch(module, input_size=8)
    assert (model.network.batch_norms, model.network.head) == (("0",), "6")
    np.testing.assert_allclose(model(PIXELS), modules.compute_logits(module, PIXELS), atol=1e-5)


def test_pointwise_convolution_is_found_as_the_head(torch):
    nn = torch.nn
    module = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(3, 4, 1), nn.Flatten())
    model = tecajax.from_torch(module, input_size=8)
    kernel = np.arange(12, dtype=np.float32).reshape(3, 4)
    expected = PIXELS.mean((1, 2)) @ kernel
    np.testing.assert_allclose(model.with_head_kernel(kernel)(PIXELS), expected, rtol=1e-5)


def test_rounding_error_of_an_ill_conditioned_network_is_accepted(torch, modules):
    layers = torch.nn.Conv2d(3, 3, 3, padding=1), modules.Lambda(lambda x: torch.sin(1e6 * x))
    module = modules.append_head(*layers)
    expected = modules.compute_logits(module, PIXELS)
    difference = tecajax.from_torch(module, input_size=8)(PIXELS) - expected
    assert np.abs(difference).max() > 1e-3 * np.abs(expected).max()


def test_invalid_modules_are_refused_with_the_cause(torch, modules, capfd):
    import timm

    nn, append_head, wrap = torch.nn, modules.append_head, modules.Lambda
    cases = [
        (object(), "takes a Python torch.nn.Module, not object"),
        (nn.Conv2d(3, 3, 1), r"maps shape \(2, 3, 8, 8\) to \(2, 3, 8, 8\)"),
        (wrap(lambda x: {"boxes": x}), "returns a dict without 'logits'"),
        (nn.Conv2d(5, 3, 1), "cannot take NCHW images of size"),
        (timm.create_model("test_resnet", num_classes=0), "has no classification head"),
        (nn.Sequential(append_head(), nn.Softmax(1)), "remove its last softmax"),
        (append_head(wrap(lambda x: x if x.sum() > 0 else -x)), "data-dependent control flow"),
        (append_head(nn.ReLU(), wrap(torch.lgamma)), r"aten.lgamma.default in module 1 of"),
        (append_head(nn.ConvTranspose2d(3, 3, 1)), "aten.convolution.* module 0 .*transposed"),
        (append_head(nn.BatchNorm2d(3, track_running_stats=False)), "module 0 .* batch statistics"),
        (append_head(wrap(lambda x: x * np.random.rand())), "differs from PyTorch by"),
    ]
    for module, message in cases:
        with pytest.raises(tecajax.InputError, match=message):
            tecajax.from_torch(module, input_size=8)
    assert capfd.readouterr().err == ""


def save_program(torch, module, batch_size=2, is_dynamic=False):
    shapes = ({0: torch.export.Dim.AUTO},) if is_dynamic else None
    program = torch.export.export(module, (torch.rand(batch_size, 3, 8, 8),), dynamic_shapes=shapes)
    torch.export.save(program, "model.pt2")


@pytest.mark.parametrize(("batch_size", "is_dynamic"), [(1, False), (4, False), (2, True)])
def test_pt2_file_runs_at_any_batch_size(torch, modules, batch_size, is_dynamic):
    module = modules.Hybrid().eval()
    save_program(torch, module, batch_size, is_dynamic)
    model = from_pt2("model.pt2")
    assert (model.metadata.input_size, model.network.head) == (8, "head")
    np.testing.assert_allclose(model(PIXELS), modules.compute_logits(module, PIXELS), atol=1e-5)
    assert jax.eval_shape(model.apply, PIXELS[:1]).output.shape == (1, 10)


def test_pt2_file_is_never_unpickled(torch, modules):
    save_program(torch, modules.append_head())
    with zipfile.ZipFile("model.pt2") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}

    def rewrite_member(suffix, contents):
        with zipfile.ZipFile("model.pt2", "w") as archive:
            for name, data in members.items():
                archive.writestr(name, contents if name.endswith(suffix) else data)

    rewrite_member("sample_inputs/model.pt", b"not a pickle")
    assert from_pt2("model.pt2").network.num_classes == 4
    rewrite_member("weights_config.json", json.dumps({"config": {"w": {"use_pickle": True}}}))
    with pytest.raises(tecajax.InputError, match="w is a pickled object"):
        from_pt2("model.pt2")


def test_pt2_files_that_cannot_run_are_refused(torch, modules):
    fold_batch = modules.Lambda(
        lambda x: x.transpose(0, 1).reshape(3, len(x), 8, 8).transpose(0, 1)
    )
    for module, message in [
        (modules.Hybrid().train(), "evaluation mode"),
        (modules.append_head(torch.nn.Dropout()).train(), "Dropout is active in module 0"),
        (modules.append_head(fold_batch), "only at a batch size of 2: export it with"),
        (modules.append_head(modules.Lambda(modify_view)), "run_decompositions"),
    ]:
        save_program(torch, module)
        with pytest.raises(tecajax.InputError, match=message):
            from_pt2("model.pt2")
