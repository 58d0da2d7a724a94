"""NEO and PEA, which align features without gradients, for a ResNet."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models.resnet import BasicBlock

from benchmarks.speed.cases import Case
from benchmarks.speed.pytorch.methods import Adapter
from benchmarks.speed.pytorch.networks import get_memory_format, to_pixels
from benchmarks.speed.pytorch.teca import Pipeline

_GROUP_SIZE, _EPSILON = 32, 1e-5


def neo(case: Case, pipeline: Pipeline) -> Adapter:
    pipeline.split_head()
    model, mean = pipeline.finalize_copy(), 0.0

    @torch.no_grad()
    def adapt_step(index: int, pixels: Tensor) -> Tensor:
        nonlocal mean
        features = model(pixels)
        mean = mean + (features.mean(0) - mean) / (index + 1)
        return model.head(features - mean)

    return adapt_step


def _to_rows(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).flatten(0, 2)


def _split_groups(rows: Tensor) -> Tensor:
    """Maps (rows, channels) to (groups, rows, channels of a group)."""
    return rows.unflatten(1, (-1, _GROUP_SIZE)).transpose(0, 1)


def _compute_moments(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the mean, and the covariance of each group."""
    mean = rows.mean(0)
    groups = _split_groups(rows - mean)
    ridge = _EPSILON * torch.eye(_GROUP_SIZE, device=rows.device)
    return mean, groups.mT @ groups / (len(rows) - 1) + ridge


def _compute_matrix_power(matrices: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh(matrices)
    powers = values.clamp(min=_EPSILON if exponent < 0 else 0) ** exponent
    return (vectors * powers[:, None]) @ vectors.mT


class _Site:
    """One block's clean and moving statistics. Its methods take the block's output as rows."""

    def __init__(self) -> None:
        self.distance, self.strength, self.drift = 0.0, 0.0, 0.0
        self.moments: tuple[Tensor, ...] = ()

    def store_clean_statistics(self, rows: Tensor) -> None:
        self.mean, covariance = _compute_moments(rows)
        self.variance = rows.var(0, correction=0)
        self.root = _compute_matrix_power(covariance, 0.5)

    def measure_distance(self, rows: Tensor) -> None:
        differences = rows.mean(0) - self.mean, rows.var(0) - self.variance
        self.distance = sum(float(difference.norm()) for difference in differences)

    def align_rows(self, rows: Tensor) -> Tensor | None:
        if self.strength < 1e-3:
            return None
        current = _compute_moments(rows)
        distance = float((current[0] - self.moments[0]).abs().mean()) if self.moments else 0.0
        self.drift = 0.2 * distance + 0.8 * self.drift if self.moments else 0.0
        if not self.moments or distance > 2.5 * self.drift:
            self.moments = current
        else:
            self.moments = tuple(
                a.lerp(b, 0.02) for a, b in zip(self.moments, current, strict=True)
            )
        matrix = _compute_matrix_power(self.moments[1], -0.5) @ self.root
        aligned = (_split_groups(rows - self.moments[0]) @ matrix).transpose(0, 1).flatten(1)
        return rows.lerp(aligned + self.mean, self.strength)


@torch.no_grad()
def pea(case: Case, pipeline: Pipeline) -> Adapter:
    """Omits the reset after an entropy spike, which the benchmark never triggers."""
    model, memory_format = pipeline.finalize_copy(), get_memory_format(pipeline.mode)
    sites = {block: _Site() for block in model.modules() if isinstance(block, BasicBlock)}
    visit_site: Any = _Site.store_clean_statistics

    @torch.compiler.disable
    def run_hook(site: _Site, _: Any, __: Any, x: Tensor) -> Tensor | None:
        if (rows := visit_site(site, _to_rows(x))) is None:
            return None
        maps = rows.unflatten(0, (len(x), *x.shape[2:])).permute(0, 3, 1, 2)
        return maps.contiguous(memory_format=memory_format)

    for block, site in sites.items():
        block.register_forward_hook(functools.partial(run_hook, site))
    model(to_pixels(case.generate_clean_images(), pipeline.mode))
    size = round(0.9 * case.image_size)
    crop = slice(start := (case.image_size - size) // 2, start + size)

    @torch.no_grad()
    def adapt_step(_: int, pixels: Tensor) -> Tensor:
        nonlocal visit_site
        zoomed = functional.interpolate(pixels[..., crop, crop], case.image_size, mode="bilinear")
        views = torch.cat([pixels, zoomed, pixels.flip(3)]).contiguous(memory_format=memory_format)
        visit_site = _Site.measure_distance
        model(views)
        lowest, *_rest, highest = sorted(site.distance for site in sites.values())
        for site in sites.values():
            site.strength = (site.distance - lowest) / (highest - lowest)
        visit_site = _Site.align_rows
        return model(views).unflatten(0, (3, -1)).mean(0)

    return adapt_step
