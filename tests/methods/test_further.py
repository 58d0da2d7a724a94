"""The behaviour of NEO, PEA, ZeroSiam, MEMO and ASR that the golden traces do not cover."""

import chex
import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import traverse_util

import tecajax
from tecajax import methods
from tecajax.methods.block_statistics import estimate_block_statistics
from tecajax.methods.pea import make_views
from tecajax.methods.zerosiam import PUBLISHED_RATES, choose_rates
from tecajax.models.network import Network
from tests import toy
from tests.methods import further

IMAGES = toy.STREAM[0]


@pytest.mark.parametrize("uses_teca", [False, True])
def test_neo_export_reproduces_logits_of_class_subset(uses_teca, tmp_path):
    classifier = toy.build_classifier().with_classes([7, 1, 4])
    enhancer = toy.build_enhancer() if uses_teca else None
    initial_state = tecajax.init(methods.neo(), classifier, enhancer=enhancer)
    state, infos = toy.run_stream(initial_state, toy.STREAM[:2])
    tecajax.save_model(path := tmp_path / "model.safetensors", tecajax.export(state))
    loaded = tecajax.load_classifier(path, like=tecajax.export(initial_state))
    toy.assert_close(loaded(toy.STREAM[1]), infos.logits[1])
    assert infos.use_enhanced[1].any() == uses_teca and not infos.use_enhanced[1].all()


def wrap_pooled_head(**options):
    module = nn.Sequential([lambda x: x.mean((1, 2)), nn.Dense(4, **options)])
    return tecajax.from_flax(module, toy.draw_variables(module, IMAGES / np.float32(255)))


def test_head_without_bias_or_normalization_is_refused():
    classifier = wrap_pooled_head(use_bias=False)
    with pytest.raises(tecajax.InputError, match="has no bias"):
        tecajax.export(tecajax.init(methods.neo(), classifier))
    with pytest.raises(tecajax.InputError, match="ZeroSiam finds no parameter"):
        tecajax.init(methods.zerosiam(), classifier)


@pytest.mark.parametrize("name", ["pea_no_views", "memo"])
def test_export_is_refused_and_enhance_works(name):
    state = further.init_case(name, enhancer=toy.build_enhancer())
    with pytest.raises(tecajax.InputError, match="no exported model reproduces"):
        tecajax.export(state)
    toy.assert_close(tecajax.enhance(state, IMAGES), toy.build_enhancer()(IMAGES))


def test_pea_with_teca_switches_between_two_independent_runs():
    images, masks = further.get_stream("pea_no_views")
    enhancer = tecajax.from_function(lambda gain, pixels: gain * pixels[:, ::-1], np.float32(0.8))
    original, enhanced = (
        toy.run_stream(further.init_case("pea_no_views"), batches, masks)[1].logits
        for batches in (images, [enhancer(batch) for batch in images])
    )
    _, infos = toy.run_stream(further.init_case("pea_no_views", enhancer=enhancer), images, masks)
    toy.assert_close(infos.logits, tecajax.switch_logits(original, enhanced))
    assert 0 < infos.use_enhanced[masks].mean() < 1


def test_pea_crop_rounds_as_torchvision_does():
    coordinates = np.float32(np.indices((224, 32)).transpose(1, 2, 0)[None])
    crop = np.asarray(jax.jit(make_views)(coordinates))[1, 0]
    toy.assert_close(np.stack([crop[0, 0], crop[-1, -1]]), np.float32([[11, 2], [212, 30]]))


def test_pea_rejects_missing_or_mismatched_statistics():
    classifier, blocks = toy.build_classifier(), ["Conv_0", "BatchNorm_0", "BatchNorm_1"]
    with pytest.raises(tecajax.InputError, match="PEA needs clean source images"):
        methods.pea()
    with pytest.raises(tecajax.InputError, match="block_statistics is a list"):
        tecajax.init(methods.pea(toy.SOURCE), classifier)
    with pytest.raises(tecajax.InputError, match="but got 0: pass their paths as blocks="):
        estimate_block_statistics(classifier, toy.SOURCE)
    for batches in ([], [np.full(IMAGES.shape, np.nan, np.float32)]):
        with pytest.raises(tecajax.InputError, match="no source images"):
            estimate_block_statistics(classifier, batches, blocks=blocks)
    with pytest.raises(tecajax.InputError, match="no inner module 'BatchNorm_0'"):
        tecajax.adapt_step(tecajax.init(further.build_pea(), further.build_vit()), IMAGES)


class RematNetwork(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.remat(nn.Dense)(3, name="first")(x)
        return nn.Dense(4, name="second")(x).mean((1, 2))


def test_pea_names_remat_as_unsupported():
    variables = toy.draw_variables(RematNetwork(), IMAGES / np.float32(255))
    classifier = tecajax.from_flax(RematNetwork(), variables)
    statistics = estimate_block_statistics(classifier, [IMAGES], blocks=["first", "second"])
    with pytest.raises(tecajax.InputError, match=r"inside nn\.remat"):
        tecajax.adapt_step(tecajax.init(methods.pea(statistics), classifier), IMAGES)


@pytest.mark.parametrize(
    ("expected", "layer_counts", "widths"),
    [
        ("ViT-B", {"LayerNorm": 25, "Conv": 1}, [768]),
        ("ViT-S", {"LayerNorm": 25}, [192]),
        ("Swin-T", {"LayerNorm": 29, "Conv": 1}, [96, 768]),
        ("ConvNeXt-T", {"LayerNorm": 23, "Conv": 22}, [96, 768]),
        ("ResNet-50-GN", {"GroupNorm": 53, "Conv": 53}, [64]),
        ("ConvNeXt-T", {"BatchNorm": 53, "Conv": 53}, [64]),
    ],
)
def test_zerosiam_rates_follow_network(expected, layer_counts, widths):
    layers = [(f"{kind}{i}", kind) for kind, count in layer_counts.items() for i in range(count)]
    params = {
        path: {"scale": np.ones(widths[i % len(widths)])} for i, (path, _) in enumerate(layers)
    }
    network = Network(nn.Dense(2), "classifier", layers=tuple(layers))
    model = tecajax.Model({"params": params}, None, None, network)
    assert choose_rates(model) is PUBLISHED_RATES[expected]


def test_memo_keeps_no_update():
    (state, infos), initial_state = further.run_case("memo"), further.init_case("memo")
    chex.assert_trees_all_equal(state.params, initial_state.params)
    assert infos.updated.all() and state.step == 1


def test_asr_orders_arrays_by_call_with_enhancer_first():
    state = further.init_case("asr_eta", enhancer=toy.build_enhancer())
    paths = state.frozen.sort_parameter_paths(traverse_util.flatten_dict(state.params))
    layers = ["enhancer/BatchNorm_0", "classifier/BatchNorm_0", "classifier/BatchNorm_1"]
    expected = [f"{layer}/{name}" for layer in layers for name in ("scale", "bias")]
    assert ["/".join(path) for path in paths] == expected


@pytest.mark.parametrize(
    ("factory", "options"),
    [
        (methods.neo, {"mean_momentum": 2}),
        (methods.zerosiam, {"batch_size": 0}),
        (methods.memo, {"views": 0}),
        (methods.asr, {"base": "tent"}),
        (methods.asr, {"threshold_scale": 0}),
    ],
)
def test_invalid_option_is_named(factory, options):
    with pytest.raises(tecajax.InputError, match=next(iter(options))):
        factory(**options)
