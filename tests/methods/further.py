"""The networks and the cases of `golden/further_methods.safetensors`."""

import functools

import jax.numpy as jnp
import numpy as np
import optax
from flax import traverse_util
from safetensors.numpy import load_file

import tecajax
from tecajax import methods
from tecajax.methods.block_statistics import estimate_block_statistics
from tecajax.networks.classifiers.vit import ViT
from tests import toy

TRACES = traverse_util.unflatten_dict(
    load_file(toy.GOLDEN / "further_methods.safetensors"), sep="/"
)
IMAGES, MASKS = toy.pad_stream()


@functools.cache
def build_vit():
    module = ViT(8, 2, 16, depth=3, patch_size=4, image_size=16, num_classes=10)
    return tecajax.from_flax(module, TRACES["vit"], input_size=16)


@functools.cache
def estimate_vit_statistics():
    return estimate_block_statistics(build_vit(), toy.SOURCE)


def flip_and_darken(key, pixels):
    return (1 - jnp.arange(len(pixels)) / 8)[:, None, None, None] * pixels[:, :, ::-1]


def build_asr(base, learning_rate):
    return methods.asr(
        base=base,
        optimizer=optax.sgd(learning_rate, 0.9, nesterov=True),
        threshold_rate=0.5,
        kept_fraction=0.8,
        reset_gain=2.0,
        source_momentum=0.9,
        batch_size=16,
        augment=toy.AUGMENTATIONS["flip"],
    )


def build_zerosiam():
    return methods.zerosiam(optimizer=optax.sgd(0.01, 0.9), predictor_factor=5.0)


def build_pea(**options):
    return methods.pea(toy.estimate_block_statistics(), group_size=6, **options)


VIT_CASES = {
    "neo": methods.neo,
    "neo_continual": lambda: methods.neo(continual=True),
    "zerosiam_vit": build_zerosiam,
    "zerosiam_single": methods.zerosiam,
    "pea_vit": lambda: methods.pea(estimate_vit_statistics(), reset_margin=0.02),
}
CASES = VIT_CASES | {
    "zerosiam_batch_norm": build_zerosiam,
    "pea_convolutional": lambda: build_pea(reset_margin=0.2),
    "pea_no_views": lambda: build_pea(use_views=False),
    "memo": lambda: methods.memo(optimizer=optax.sgd(0.01), views=6, augment=flip_and_darken),
    "asr_roid": lambda: build_asr("roid", 0.02),
    "asr_eta": lambda: build_asr("eta", 0.2),
}


def init_case(name, **options):
    classifier = build_vit() if name in VIT_CASES else toy.build_classifier()
    return tecajax.init(CASES[name](), classifier, **options)


def get_stream(name):
    """Returns the padded batches of a case, and their masks."""
    if name == "zerosiam_single":
        return IMAGES[0, :, None], MASKS[0, :, None]
    if name == "memo":
        return IMAGES[7:], MASKS[7:]
    if name.startswith("pea"):  # The last three batches are darker.
        pixels = IMAGES / np.float32(255)
        return np.concatenate([pixels[:5], pixels[5:] / 4]), MASKS
    count = 2 if name.startswith("asr") else 1
    return np.concatenate([IMAGES] * count), np.concatenate([MASKS] * count)


@functools.cache
def run_case(name):
    return toy.run_stream(init_case(name), *get_stream(name))
