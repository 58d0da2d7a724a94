"""Defines the samples in `stored/release-*.tar.xz`. Run as a script, it writes such an archive."""

import functools
import sys
import tarfile
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
from safetensors.numpy import save_file

import tecajax
from tecajax import methods
from tecajax.networks.auxiliary.projector import Projector
from tecajax.networks.auxiliary.realnvp import RealNVP
from tecajax.networks.classifiers.preactivation_resnet import PreactivationResNet
from tecajax.networks.classifiers.resnet import ResNet
from tecajax.networks.classifiers.vit import ViT
from tecajax.networks.classifiers.wide_resnet import WideResNet
from tecajax.networks.enhancers.fast import FastEnhancer
from tecajax.networks.enhancers.general import GeneralEnhancer
from tecajax.networks.enhancers.urie import URIE
from tecajax.storage.progress_files import save_progress
from tests import toy
from tests.methods import test_default, test_extractor

MODULES = {
    "FastEnhancer": FastEnhancer(width=4, patch=2, bands=2),
    "GeneralEnhancer": GeneralEnhancer(width=4, patch=2, bands=2),
    "PreactivationResNet": PreactivationResNet((1, 1), width=8),
    "ResNet": ResNet((1, 1, 1), num_classes=10, width=2, stem_stride=1),
    "URIE": URIE(width=2),
    "ViT": ViT(width=8, heads=2, mlp_width=8, depth=1, patch_size=8, image_size=32, num_classes=10),
    "WideResNet": WideResNet(depth=1, width=2),
}
MODEL_NAMES = (*MODULES, "Projector", "RealNVP", "Foreign", "Switched")

# Golden cases, whose compiled programs other tests share.
GOLDEN_CASES = {
    "source": "source",
    "bn_adapt": "teca_bn_adapt",
    "tent": "tent_adam",
    "eta": "eta",
    "eata": "teca_eata",
    "cotta": "cotta_plain_flip",
    "rotta": "rotta_flip",
    "t3a": "teca_t3a",
    "sar": "sar",
    "roid": "roid",
}
# Demo images in batches of 32. Under "default-untrusted", the last batch has a trust of 0.
DEMO_STREAMS = {
    "default": test_default.BRIGHT[:320],
    "default-untrusted": test_default.IMAGES[test_default.SORTED[:128]],
}
THREE_STAGE_NAMES = ("sar-three-stages", "deyo-three-stages")
NEWER_METHODS = ("asr", "memo", "neo", "pea", "zerosiam")
RELEASED_METHODS = [name for name in methods.__all__[1:] if name not in NEWER_METHODS]
STATE_NAMES = (*RELEASED_METHODS, "tent-stream", "default-untrusted", *THREE_STAGE_NAMES)
PROGRESS_NAMES = (*DEMO_STREAMS, *THREE_STAGE_NAMES)


@functools.cache
def build_model(name):
    if name == "Foreign":
        return toy.build_classifier()
    if name == "Switched":
        classifier, enhancer = build_model("ResNet"), build_model("FastEnhancer")
        state = tecajax.init(methods.bn_adapt(), classifier, enhancer=enhancer)
        return tecajax.export(tecajax.adapt_step(state, toy.STREAM[0])[0])
    if name == "Projector":
        return test_extractor.build_auxiliary(Projector(5), None)
    if name == "RealNVP":
        return test_extractor.build_auxiliary(RealNVP(2, couplings=2), mean=0.5, deviation=0.25)
    variables = toy.draw_variables(MODULES[name], np.zeros((1, 32, 32, 3), np.float32))
    # Large kernels repeat 251 values, so that the archive compresses them.
    variables = jax.tree.map(lambda leaf: np.resize(leaf.ravel()[:251], leaf.shape), variables)
    if "stream" in variables:
        variables["stream"] = jax.tree.map(np.abs, variables["stream"])
    return tecajax.from_flax(MODULES[name], variables, mean=0.5, std=0.25, input_size=32)


def load_model(directory, name):
    path = directory / "models" / f"{name}.safetensors"
    if name == "RealNVP":
        return tecajax.load_flow(path)
    if name == "Projector":
        return tecajax.load_head(path)
    if name in ("FastEnhancer", "GeneralEnhancer", "URIE"):
        return tecajax.load_enhancer(path)
    return tecajax.load_classifier(path, like=toy.build_classifier() if name == "Foreign" else None)


def compute_output(model):
    if feature_spec := model.metadata.feature_spec:
        features = np.random.default_rng(0).random((1, *feature_spec.shape), np.float32)
        return jax.jit(lambda inputs: model.apply(inputs).output)(features)
    return model(test_default.IMAGES[:1])


def init_state(name, **options):
    """Returns the initial state of the sample `name`. `options` go to a three-stage factory."""
    if name in GOLDEN_CASES:
        return toy.init_case(GOLDEN_CASES[name])
    if name in DEMO_STREAMS:
        return test_default.init_default_state()
    if name in ("ttt", "ttt_plus_plus", "tttflow"):
        return test_extractor.init_state(name, **{"online": True} if name == "tttflow" else {})
    if name == "tent-stream":
        return tecajax.init(
            methods.tent(), toy.build_classifier(), enhancer=build_model("FastEnhancer")
        )
    # These thresholds select images although the weights are random.
    deyo_options = {"entropy_margin": 3.0, "drop_threshold": -1.0, "optimizer": optax.adam(0.01)}
    if name in THREE_STAGE_NAMES:
        method = (
            methods.sar(entropy_margin=3.0, optimizer=optax.sgd(0.5, 0.9), **options)
            if name == "sar-three-stages"
            else methods.deyo(**deyo_options, **options)
        )
        return tecajax.init(method, build_model("ResNet"))
    if name == "tttflow_control":
        method = methods.tttflow_control(test_extractor.get_flow(), steps=3)
    else:
        method_options = {
            "cmf": {"augment": toy.AUGMENTATIONS[None]},
            "deyo": deyo_options,
            "rdumb": {"reset_every": 4, "entropy_margin": 3.0},
        }
        method = getattr(methods, name)(**method_options.get(name, {}))
    return tecajax.init(method, toy.build_classifier())


def get_batches(name):
    """Returns the batches before the state is saved, and the two batches after it."""
    if name in DEMO_STREAMS:
        batches = DEMO_STREAMS[name].reshape(-1, 32, 32, 32, 3)
    elif name in ("ttt", "ttt_plus_plus"):
        batches = [images[:5] for images in toy.STREAM[:3]]
    else:
        batches = toy.STREAM[:5]
    return batches[:-2], batches[-2:]


def write_samples(directory):
    expected = {}
    for name in MODEL_NAMES:
        tecajax.save_model(directory / "models" / f"{name}.safetensors", build_model(name))
        expected[f"models/{name}"] = compute_output(load_model(directory, name))
    (directory / "progress").mkdir()
    for name in STATE_NAMES:
        earlier_batches, next_batches = get_batches(name)
        state, infos = toy.run_stream(init_state(name), earlier_batches)
        tecajax.save(directory / "states" / name, state)
        expected[f"states/{name}"] = toy.run_stream(state, next_batches)[1].logits
        if name in PROGRESS_NAMES:
            path = directory / "progress" / f"{name}.safetensors"
            save_progress(path, len(earlier_batches), state, {"trust": infos.trust})
        if name in DEMO_STREAMS:
            expected[f"exports/{name}"] = compute_output(tecajax.export(state))
    for path in directory.rglob("commit_success.txt"):  # Orbax writes the absolute path there.
        path.write_text("Checkpoint commit was successful")
    arrays = {name: np.array(value, order="C") for name, value in expected.items()}
    assert all(np.isfinite(array).all() for array in arrays.values())
    save_file(arrays, directory / "expected.safetensors")


def write_archive(path):
    def strip_owner(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tempfile.TemporaryDirectory() as directory:
        write_samples(Path(directory))
        with tarfile.open(path, "w:xz") as archive:
            archive.add(directory, ".", filter=strip_owner)


if __name__ == "__main__":
    write_archive(sys.argv[1])
