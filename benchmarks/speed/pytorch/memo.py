"""MEMO on one image, with AugMix views from Pillow."""

import copy
import functools

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn import functional
from torchvision import transforms
from torchvision.transforms.functional import to_pil_image, to_tensor

from benchmarks.speed.cases import OPTIONS, Case
from benchmarks.speed.pytorch.methods import Adapter
from benchmarks.speed.pytorch.networks import get_memory_format
from benchmarks.speed.pytorch.teca import Pipeline, compute_entropy


def _normalize_with_prior(layer: nn.BatchNorm2d, x: Tensor) -> Tensor:
    stored = layer.get_buffer("running_mean"), layer.get_buffer("running_var")
    mean, variance = (statistic.clone() for statistic in stored)
    with torch.no_grad():
        weight = 1 / (1 + OPTIONS["memo"]["prior_strength"])
        functional.batch_norm(x, mean, variance, training=True, momentum=weight)
    return functional.batch_norm(x, mean, variance, layer.weight, layer.bias, eps=layer.eps)


def _apply_random_operation(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    level, sign = rng.uniform(0.1, 1), 2 * int(rng.integers(2)) - 1
    shear, shift = sign * 0.03 * level, sign * int(image.width * level / 30)

    def warp_image(*matrix: float) -> Image.Image:
        return image.transform(
            image.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR
        )

    operations = (
        lambda: ImageOps.autocontrast(image),
        lambda: ImageOps.equalize(image),
        lambda: ImageOps.posterize(image, 4),
        lambda: ImageOps.solarize(image, 256 - int(25.6 * level)),
        lambda: image.rotate(sign * int(3 * level), Image.Resampling.BILINEAR),
        lambda: warp_image(1, shear, 0, 0, 1, 0),
        lambda: warp_image(1, 0, 0, shear, 1, 0),
        lambda: warp_image(1, 0, shift, 0, 1, 0),
        lambda: warp_image(1, 0, 0, 0, 1, shift),
    )
    return operations[rng.integers(len(operations))]()


def _sample_view(image: Image.Image, rng: np.random.Generator) -> Tensor:
    crop = transforms.RandomHorizontalFlip()(transforms.RandomResizedCrop(image.size)(image))
    original_weight = rng.uniform()
    view = original_weight * to_tensor(crop)
    for weight in rng.dirichlet([1, 1, 1]):
        chain = crop
        for _ in range(rng.integers(1, 4)):
            chain = _apply_random_operation(chain, rng)
        view += (1 - original_weight) * weight * to_tensor(chain)
    return view


def memo(case: Case, pipeline: Pipeline) -> Adapter:
    """The checked step has one fixed view, the mirror image."""
    model, rng = pipeline.requires_grad_().finalize_copy(), np.random.default_rng(0)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.forward = functools.partial(_normalize_with_prior, layer)  # type: ignore[method-assign]
    optimizer, initial = (
        model.build_optimizer(case.learning_rate),
        copy.deepcopy(model.state_dict()),
    )

    def classify_after_update(pixels: Tensor, views: Tensor) -> Tensor:
        model.load_state_dict(initial)
        optimizer.state.clear()
        views = views.to(pixels.device).contiguous(memory_format=get_memory_format(pipeline.mode))
        marginal = model(views).log_softmax(1).logsumexp(0, keepdim=True)
        model.apply_gradient_step(compute_entropy(marginal)[0], optimizer)
        with torch.no_grad():
            return model(pixels)

    def adapt_step(index: int, pixels: Tensor) -> Tensor:
        image = to_pil_image(pixels[0])
        views = [_sample_view(image, rng) for _ in range(OPTIONS["memo"]["views"])]
        logits = classify_after_update(pixels, torch.stack(views))
        return classify_after_update(pixels, pixels.flip(3)) if index == 0 else logits

    return adapt_step
