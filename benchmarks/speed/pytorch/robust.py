"""SAR, DeYO, ROID and LAME, for a ResNet."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.speed.cases import OPTIONS, Case
from benchmarks.speed.pytorch.device import DEVICE
from benchmarks.speed.pytorch.methods import Adapter
from benchmarks.speed.pytorch.networks import get_head, get_memory_format
from benchmarks.speed.pytorch.teachers import compute_cross_entropy, sample_random_view
from benchmarks.speed.pytorch.teca import Pipeline, compute_entropy, use_batch_statistics


def _prepare_training(
    pipeline: Pipeline, *, trains_last_stage: bool
) -> tuple[Pipeline, list[nn.Parameter]]:
    use_batch_statistics(pipeline.classifier)
    pipeline.unfreeze_normalization()
    if not trains_last_stage:
        pipeline.classifier.get_submodule("layer4").requires_grad_(False)
    model = pipeline.finalize_copy()
    return model, [param for param in model.parameters() if param.requires_grad]


def sar(case: Case, pipeline: Pipeline) -> Adapter:
    """Omits the reset, which the benchmark never triggers."""
    model, params = _prepare_training(pipeline, trains_last_stage=False)
    optimizer, options = model.build_optimizer(), OPTIONS["sar"]

    def adapt_step(_: int, pixels: Tensor) -> Tensor:
        logits = model(pixels)
        entropies = compute_entropy(logits)
        selected = entropies < options["entropy_margin"]
        gradients = torch.autograd.grad(entropies[selected].mean(), params)
        step_size = options["radius"] / (float(nn.utils.get_total_norm(gradients)) + 1e-12)
        for param, gradient in zip(params, gradients, strict=True):
            param.data += step_size * gradient
        entropies = compute_entropy(model(pixels))[selected]
        entropies[entropies < options["entropy_margin"]].mean().backward()
        for param, gradient in zip(params, gradients, strict=True):
            param.data -= step_size * gradient
        optimizer.step()
        optimizer.zero_grad()
        return logits

    return adapt_step


def deyo(case: Case, pipeline: Pipeline) -> Adapter:
    model, _ = _prepare_training(pipeline, trains_last_stage=False)
    optimizer, options, tile_size = model.build_optimizer(), OPTIONS["deyo"], case.image_size // 4

    def shuffle_tiles(pixels: Tensor) -> Tensor:
        image_count = len(pixels)
        tiles = (
            pixels.reshape(image_count, 3, 4, tile_size, 4, tile_size)
            .permute(0, 2, 4, 1, 3, 5)
            .flatten(1, 2)
        )
        tiles = tiles[torch.arange(image_count)[:, None], torch.rand(image_count, 16).argsort(1)]
        joined = tiles.unflatten(1, (4, 4)).permute(0, 3, 1, 4, 2, 5).reshape(pixels.shape)
        return joined.contiguous(memory_format=get_memory_format(pipeline.mode))

    def adapt_step(_: int, pixels: Tensor) -> Tensor:
        logits = model(pixels)
        entropies = compute_entropy(logits)
        confident = entropies < options["entropy_margin"]
        entropies = entropies[confident]
        with torch.no_grad():
            confidence, label = logits[confident].softmax(1).max(1)
            shuffled_probs = model(shuffle_tiles(pixels[confident])).softmax(1)
            drops = confidence - shuffled_probs.gather(1, label[:, None])[:, 0]
            weights = (0.4 * math.log(logits.shape[1]) - entropies).exp() + drops.exp()
        model.apply_gradient_step(
            (weights * entropies)[drops > options["drop_threshold"]].mean(), optimizer
        )
        return logits

    return adapt_step


def roid(case: Case, pipeline: Pipeline) -> Adapter:
    """The augmented pass has only the kept images, about half of the batch."""
    model, params = _prepare_training(pipeline, trains_last_stage=True)
    optimizer, initial_params = (
        model.build_optimizer(),
        [param.detach().clone() for param in params],
    )
    class_count = get_head(model).out_features
    mean_probs = torch.full((class_count,), 1 / class_count, device=DEVICE)

    def rescale_to_unit_range(values: Tensor) -> Tensor:
        return (values - values.min()) / (values.max() - values.min())

    def adapt_step(_: int, pixels: Tensor) -> Tensor:
        nonlocal mean_probs
        logits = model(pixels)
        image_count = len(logits)
        with torch.no_grad():
            probs = logits.softmax(1)
            diversity = rescale_to_unit_range(
                -functional.cosine_similarity(probs, mean_probs[None])
            )
            weights = (3 * diversity * rescale_to_unit_range(-compute_entropy(logits))).exp()
            kept, prior = diversity >= diversity.mean(), probs.mean(0)
            mean_probs = 0.9 * mean_probs + 0.1 * prior
        kept_logits, capped = logits[kept], logits[kept].softmax(1).clamp(max=0.99)
        view = sample_random_view(pixels[kept], pipeline.mode, is_sharp=True)
        torch._dynamo.maybe_mark_dynamic(view, 0)  # One compilation serves every batch size.
        view_logits = model(view)
        losses = (
            compute_cross_entropy(kept_logits, view_logits)
            + compute_cross_entropy(view_logits, kept_logits)
        ) / 2
        losses = losses - (capped * (capped / (1 - capped) + 1e-5).log()).sum(1)
        model.apply_gradient_step((weights[kept] * losses).sum() / image_count, optimizer)
        for param, initial in zip(params, initial_params, strict=True):
            param.data.lerp_(initial, 0.01)
        smoothing = max(1 / image_count, 1 / class_count) / prior.max()
        return logits * (prior + smoothing) / (1 + smoothing * class_count)

    return adapt_step


def lame(case: Case, pipeline: Pipeline) -> Adapter:
    pipeline.split_head()
    model = pipeline.finalize_copy()

    @torch.no_grad()
    def adapt_step(_: int, pixels: Tensor) -> Tensor:
        features = model(pixels)
        log_y, unit_features = model.head(features).log_softmax(1), functional.normalize(features)
        distances = torch.cdist(unit_features, unit_features)
        affinity = (-distances.square() / (2 * distances.kthvalue(5).values.mean() ** 2)).exp()
        prior, previous_energy = (log_y.exp() + 1e-10).log(), math.inf
        for iteration in range(100):
            scores = prior + affinity @ log_y.exp()
            log_y = scores.log_softmax(1)
            energy = float((log_y.exp() * (log_y - scores)).sum())
            if iteration >= 2 and abs(energy - previous_energy) <= 1e-8 * abs(previous_energy):
                break
            previous_energy = energy
        return log_y

    return adapt_step
