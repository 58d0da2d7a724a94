"""The baseline's step for each case."""

from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models.feature_extraction import create_feature_extractor

from benchmarks.speed.cases import CONVERTED_FILE, LEARNING_RATE, Case, Step
from benchmarks.speed.pytorch import alignment, memo, methods, networks, robust, teachers, tttflow
from benchmarks.speed.pytorch.device import DEVICE
from benchmarks.speed.pytorch.networks import MEAN, STD, to_pixels
from benchmarks.speed.pytorch.teca import Pipeline

_METHODS = {
    "source": methods.source,
    "input_adapt": methods.source,
    "bn_adapt": methods.bn_adapt,
    "tent": methods.tent,
    "eta": methods.eata,
    "eata": methods.eata,
    "cotta": teachers.cotta,
    "rotta": teachers.rotta,
    "t3a": methods.t3a,
    "sar": robust.sar,
    "deyo": robust.deyo,
    "roid": robust.roid,
    "lame": robust.lame,
    "neo": alignment.neo,
    "pea": alignment.pea,
    "zerosiam": methods.zerosiam,
    "memo": memo.memo,
    "asr": methods.asr,
}


def make_step(case: Case, directory: Path, mode: str) -> Step:
    if case.kind == "training":
        return _make_training_step(case, directory, mode)
    if case.method == "tttflow":
        return tttflow.make_step(case, directory, mode)
    factory = methods.make_sweep if case.kind == "sweep" else _METHODS[case.method]
    adapt = factory(case, Pipeline(case, directory, mode))
    return lambda index, images: adapt(index, to_pixels(images, mode)).numpy(force=True)


def get_gpu_peak_bytes() -> int:
    """Returns the peak device memory in bytes since the last call, or 0 on a CPU."""
    if DEVICE == "cpu":
        return 0
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak


def prepare_case(case: Case, directory: Path) -> int:
    """Writes the weights. Returns a step's operation count in products and convolutions."""
    networks.write_random_weights(case, directory)
    if case.method == "tttflow":
        tttflow.write_random_flow(directory)
    if case.is_converted:
        _write_converted_model(case, directory)
    step = make_step(case, directory, "eager")
    with FlopCounterMode(display=False) as counter:
        step(case.checked_step_count, case.generate_images(0))
    return counter.get_total_flops()


def _write_converted_model(case: Case, directory: Path) -> None:
    import tecajax  # The timed PyTorch workers must not import JAX.

    module = networks.load_network(directory, case.network, "eager").cpu()
    mean, std = (tuple(values.flatten().tolist()) for values in (MEAN, STD))
    model = tecajax.from_torch(module, input_size=case.image_size, mean=mean, std=std)
    tecajax.save_model(directory / CONVERTED_FILE, model)


def _make_training_step(case: Case, directory: Path, mode: str) -> Step:
    """The loss of `tecajax train-enhancer`. The degraded images are the clean ones, squared."""
    enhancer = networks.compile_if_requested(
        networks.load_network(directory, "urie", mode).train().requires_grad_(), mode
    )
    stages = ["layer2", "layer3", "layer4"]
    classifier = create_feature_extractor(
        networks.load_network(directory, case.network, mode), stages
    ).eval()
    classifier = networks.compile_if_requested(classifier, mode)
    optimizer = torch.optim.Adam(enhancer.parameters(), LEARNING_RATE)

    def run_step(_: int, images: np.ndarray) -> np.ndarray:
        clean = to_pixels(images, mode)
        enhanced = enhancer((clean.square() - MEAN) / STD)
        with torch.no_grad():
            targets = classifier((clean - MEAN) / STD)
        features = classifier(enhanced)
        loss = functional.l1_loss(enhanced * STD + MEAN, clean)
        for stage, target in targets.items():
            error = functional.mse_loss(features[stage], target) / (target.square().mean() + 1e-8)
            loss = loss + error / len(stages)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(enhancer.parameters(), 1.0)
        optimizer.step()
        return loss.numpy(force=True)

    return run_step
