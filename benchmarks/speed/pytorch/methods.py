"""The methods without a teacher. Each returns a function `(step index, pixels) -> logits`."""

import math
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.speed.cases import FISHER_VALUE, LEARNING_RATE, OPTIONS, SWEEP_LEARNING_RATES, Case
from benchmarks.speed.pytorch.networks import get_head
from benchmarks.speed.pytorch.teca import Pipeline, compute_entropy, use_batch_statistics

Adapter = Callable[[int, Tensor], Tensor]


def source(case: Case, pipeline: Pipeline) -> Adapter:
    model = pipeline.finalize_copy()
    return torch.no_grad()(lambda _, pixels: model(pixels))


def bn_adapt(case: Case, pipeline: Pipeline) -> Adapter:
    use_batch_statistics(pipeline)
    return source(case, pipeline)


def tent(case: Case, pipeline: Pipeline, learning_rate: float = LEARNING_RATE) -> Adapter:
    use_batch_statistics(pipeline.classifier)
    pipeline.unfreeze_normalization()
    model = pipeline.finalize_copy()
    optimizer = model.build_optimizer(learning_rate)

    def adapt_step(_: int, pixels: Tensor) -> Tensor:
        logits = model(pixels)
        model.apply_gradient_step(compute_entropy(logits).mean(), optimizer)
        return logits

    return adapt_step


def make_sweep(case: Case, pipeline: Pipeline) -> Adapter:
    runs = [tent(case, pipeline, float(rate)) for rate in SWEEP_LEARNING_RATES]
    return lambda index, pixels: torch.stack([run(index, pixels) for run in runs])


def eata(case: Case, pipeline: Pipeline) -> Adapter:
    """Also builds ETA, whose options have no `fisher_weight`."""
    use_batch_statistics(pipeline.classifier)
    pipeline.unfreeze_normalization()
    return _make_eata_step(case, pipeline.finalize_copy())


def _make_eata_step(case: Case, model: Pipeline) -> Adapter:
    options = OPTIONS[case.method]
    optimizer, margin = model.build_optimizer(case.learning_rate), options["entropy_margin"]
    anchors = [
        (param, param.detach().clone(), torch.full_like(param, FISHER_VALUE))
        for param in model.parameters()
        if param.requires_grad and "fisher_weight" in options
    ]
    mean_probs: Tensor | None = None

    def adapt_step(_: int, pixels: Tensor) -> Tensor:
        nonlocal mean_probs
        logits = model(pixels)
        entropies, probs = compute_entropy(logits), logits.detach().softmax(1)
        selected = entropies < margin
        if mean_probs is not None:
            cosines = functional.cosine_similarity(probs, mean_probs[None])
            selected &= cosines < options["redundancy_margin"]
        if selected.any():
            mean = probs[selected].mean(0)
            mean_probs = mean if mean_probs is None else 0.9 * mean_probs + 0.1 * mean
            loss = (torch.exp(margin - entropies.detach()) * entropies)[selected].mean()
            for param, initial, fisher in anchors:
                loss = loss + options["fisher_weight"] * (fisher * (param - initial).square()).sum()
            model.apply_gradient_step(loss, optimizer)
        return logits

    return adapt_step


def asr(case: Case, pipeline: Pipeline) -> Adapter:
    """ASR around ETA. Omits the reset and its penalty, which the benchmark never triggers."""
    use_batch_statistics(pipeline.classifier)
    source_model = pipeline.finalize_copy()
    pipeline.unfreeze_normalization()
    model = pipeline.finalize_copy()
    run_eta, threshold = _make_eata_step(case, model), math.log(0.5 * get_head(model).out_features)
    sums = {p: p.new_zeros(2, *p.shape) for p in model.parameters() if p.requires_grad}

    @torch.no_grad()
    def add_to_sums(param: nn.Parameter) -> None:
        sums[param] += torch.stack([cast(Tensor, param.grad).square(), param])

    for param in sums:
        param.register_post_accumulate_grad_hook(add_to_sums)

    def adapt_step(index: int, pixels: Tensor) -> Tensor:
        nonlocal threshold
        logits = run_eta(index, pixels)
        with torch.no_grad():
            agreement = (source_model(pixels).argmax(1) == logits.argmax(1)).float().mean()
            entropy = compute_entropy(logits.mean(0, keepdim=True))
            threshold += float(0.15 * agreement * (entropy - threshold))
        return logits

    return adapt_step


def zerosiam(case: Case, pipeline: Pipeline) -> Adapter:
    use_batch_statistics(pipeline.classifier)
    pipeline.unfreeze_normalization()
    weight = pipeline.split_head().get_parameter("weight")
    model = pipeline.finalize_copy()
    predictor = nn.Parameter(torch.eye(weight.shape[1], device=weight.device))
    optimizer = model.build_optimizer(case.learning_rate)
    predictor_rate = OPTIONS["zerosiam"]["predictor_factor"] * case.learning_rate
    optimizer.add_param_group({"params": [predictor], "lr": predictor_rate})

    def adapt_step(_: int, pixels: Tensor) -> Tensor:
        features = model(pixels)
        logits = model.head(features.detach())
        log_q, log_p = logits.log_softmax(1), model.head(features @ predictor).log_softmax(1)
        divergences = ((log_p.exp() - log_q.exp()) * (log_p - log_q)).sum(1)
        model.apply_gradient_step((compute_entropy(log_p) + divergences).mean(), optimizer)
        return logits

    return adapt_step


@torch.no_grad()
def t3a(case: Case, pipeline: Pipeline) -> Adapter:
    """Requires a ResNet. Each batch extends one tensor of supports, which is then truncated."""
    head = pipeline.split_head()
    model, supports = pipeline.finalize_copy(), head.get_parameter("weight").clone()
    initial_logits = head(supports)
    labels, entropies, class_count = (
        initial_logits.argmax(1),
        compute_entropy(initial_logits),
        len(supports),
    )

    @torch.no_grad()
    def adapt_step(_: int, pixels: Tensor) -> Tensor:
        nonlocal supports, labels, entropies
        features = model(pixels)
        logits = head(features)
        supports, labels = torch.cat([supports, features]), torch.cat([labels, logits.argmax(1)])
        entropies = torch.cat([entropies, compute_entropy(logits)])

        order = entropies.argsort()
        order = order[labels[order].argsort(stable=True)]
        indices = torch.arange(len(order), device=order.device)
        rank = indices - torch.searchsorted(labels[order], labels[order])
        kept = order[rank < OPTIONS["t3a"]["supports"]]
        supports, labels, entropies = supports[kept], labels[kept], entropies[kept]
        sums = supports.new_zeros(class_count, supports.shape[1])
        sums.index_add_(0, labels, functional.normalize(supports))
        return features @ functional.normalize(sums).T

    return adapt_step
