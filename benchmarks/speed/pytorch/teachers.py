"""CoTTA and RoTTA."""

import collections
import dataclasses
import math

import torch
from torch import Tensor, nn
from torchvision import transforms
from torchvision.transforms import functional as imaging

from benchmarks.speed.cases import OPTIONS, Case
from benchmarks.speed.pytorch.methods import Adapter
from benchmarks.speed.pytorch.networks import get_memory_format
from benchmarks.speed.pytorch.teca import Pipeline, use_batch_statistics


def sample_random_view(pixels: Tensor, mode: str, *, is_sharp: bool = False) -> Tensor:
    """With `is_sharp`, as in ROID, the padding is reflected and there is no blur or noise."""
    image_size, gamma = pixels.shape[-1], float(torch.empty(()).uniform_(0.7, 1.3))
    steps = [
        transforms.ColorJitter(0.4, 0.3, 0.5, 0.06),
        lambda x: imaging.adjust_gamma(x.clamp(1e-8, 1), gamma),
        transforms.Pad(image_size // 2, padding_mode="reflect" if is_sharp else "edge"),
        transforms.RandomAffine(
            15, (1 / 16,) * 2, (0.9, 1.1), None, imaging.InterpolationMode.BILINEAR
        ),
        nn.Identity() if is_sharp else transforms.GaussianBlur(5, (0.001, 0.5)),
        transforms.CenterCrop(image_size),
        transforms.RandomHorizontalFlip(),
    ]
    view = transforms.Compose(steps)(pixels)
    if not is_sharp:
        view = (view + 0.005 * torch.randn_like(view)).clamp(0, 1)
    return view.contiguous(memory_format=get_memory_format(mode))


def compute_cross_entropy(target: Tensor, logits: Tensor) -> Tensor:
    return -(target.softmax(1) * logits.log_softmax(1)).sum(1)


@torch.no_grad()
def _update_teacher(teacher: nn.Module, student: nn.Module, decay: float) -> None:
    for average, param in zip(teacher.parameters(), student.parameters(), strict=True):
        if param.requires_grad:
            average.lerp_(param, 1 - decay)


def cotta(case: Case, pipeline: Pipeline) -> Adapter:
    use_batch_statistics(pipeline.classifier)
    anchor, teacher, options = pipeline.finalize_copy(), pipeline.finalize_copy(), OPTIONS["cotta"]
    student = pipeline.finalize_copy().requires_grad_()
    optimizer = student.build_optimizer()

    def adapt_step(index: int, pixels: Tensor) -> Tensor:
        with torch.no_grad():
            if anchor(pixels).softmax(1).amax(1).mean() < case.get_confidence_threshold(index):
                views = (sample_random_view(pixels, pipeline.mode) for _ in range(options["views"]))
                target = torch.stack([teacher(view) for view in views]).mean(0)
            else:
                target = teacher(pixels)
        logits = student(pixels)
        loss = (
            compute_cross_entropy(target, logits) + compute_cross_entropy(logits, target)
        ).mean() / 2
        student.apply_gradient_step(loss, optimizer)
        _update_teacher(teacher, student, options["ema_decay"])
        with torch.no_grad():
            for param, initial in zip(student.parameters(), anchor.parameters(), strict=True):
                torch.where(
                    torch.rand_like(param) < options["restore_prob"], initial, param, out=param
                )
        return target

    return adapt_step


class _MovingBatchNorm(nn.Module):
    """In training mode, updates its moving statistics with the batch before normalising."""

    def __init__(self, source: nn.BatchNorm2d) -> None:
        super().__init__()
        self.source = source

    def forward(self, x: Tensor) -> Tensor:
        layer = self.source
        if not self.training:
            return layer(x)
        assert layer.running_mean is not None and layer.running_var is not None
        variance, mean = torch.var_mean(x, (0, 2, 3), correction=0)
        momentum = OPTIONS["rotta"]["bn_momentum"]
        mean = (1 - momentum) * layer.running_mean + momentum * mean
        variance = (1 - momentum) * layer.running_var + momentum * variance
        layer.running_mean, layer.running_var = mean.detach(), variance.detach()
        gain = layer.weight * torch.rsqrt(variance + layer.eps)
        return torch.addcmul((layer.bias - mean * gain)[:, None, None], x, gain[:, None, None])


@dataclasses.dataclass(eq=False)
class _BankItem:
    pixels: Tensor
    label: int
    uncertainty: float
    age: int = 0


def _insert_item(
    bank: list[_BankItem], new_item: _BankItem, capacity: int, class_count: int
) -> None:
    def compute_eviction_score(item: _BankItem) -> float:
        return 1 / (1 + math.exp(-item.age / capacity)) + item.uncertainty

    counts = collections.Counter(item.label for item in bank)
    is_below_quota = counts[new_item.label] < capacity / class_count
    if is_below_quota and len(bank) < capacity:
        bank.append(new_item)
    else:
        max_count = max(counts.values())
        candidates = [
            i
            for i in bank
            if (counts[i.label] == max_count if is_below_quota else i.label == new_item.label)
        ]
        evicted = max(candidates, key=compute_eviction_score)
        if compute_eviction_score(evicted) > compute_eviction_score(new_item):
            bank[bank.index(evicted)] = new_item
    for item in bank:
        item.age += 1


def rotta(case: Case, pipeline: Pipeline) -> Adapter:
    pipeline.unfreeze_normalization()
    for path, layer in list(pipeline.classifier.named_modules()):
        if isinstance(layer, nn.BatchNorm2d):
            pipeline.classifier.set_submodule(path, _MovingBatchNorm(layer))
    teacher, student, options = pipeline.finalize_copy(), pipeline.finalize_copy(), OPTIONS["rotta"]
    optimizer, capacity, image_count = student.build_optimizer(), options["capacity"], 0
    bank: list[_BankItem] = []

    def train_on_bank() -> None:
        stored = torch.stack([item.pixels for item in bank])
        stored = stored.contiguous(memory_format=get_memory_format(pipeline.mode))
        teacher.classifier.train()
        student.classifier.train()
        with torch.no_grad():
            target = teacher(stored)
        timeliness = torch.sigmoid(-stored.new_tensor([item.age for item in bank]) / capacity)
        losses = compute_cross_entropy(target, student(sample_random_view(stored, pipeline.mode)))
        student.apply_gradient_step((timeliness * losses).mean(), optimizer)
        _update_teacher(teacher, student, options["ema_decay"])

    def adapt_step(_: int, pixels: Tensor) -> Tensor:
        nonlocal image_count
        with torch.no_grad():
            logits = teacher.eval()(pixels)
        probs, class_count = logits.softmax(1), logits.shape[1]
        uncertainties = -(probs * (probs + 1e-6).log()).sum(1) / math.log(class_count)
        for row in zip(pixels, probs.argmax(1).tolist(), uncertainties.tolist(), strict=True):
            _insert_item(bank, _BankItem(*row), capacity, class_count)
            image_count += 1
            if image_count % options["update_every"] == 0:
                train_on_bank()
        return logits

    return adapt_step
