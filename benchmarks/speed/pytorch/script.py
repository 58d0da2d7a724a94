"""A whole evaluation script, from JPEG files to the error."""

from pathlib import Path

import numpy as np
import torch
from torchvision import datasets, transforms

from benchmarks.speed.cases import Case
from benchmarks.speed.pytorch.steps import make_step


def evaluate_directory(case: Case, directory: Path, mode: str) -> np.ndarray:
    """Prints the error, and returns the confidences of the first batches."""
    preprocess = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224), np.array])
    photos = datasets.ImageFolder(directory / "photos", preprocess)
    loader = torch.utils.data.DataLoader(photos, case.batch_size, num_workers=2)
    step, error_count, confidences = make_step(case, directory, mode), 0, []
    for index, (images, labels) in enumerate(loader):
        confidence, prediction = torch.from_numpy(step(index, images.numpy())).softmax(1).max(1)
        error_count += int((prediction != labels).sum())
        confidences.append(confidence.numpy())
    print(f"Error: {100 * error_count / len(photos):.2f}%")
    return np.stack(confidences[: case.checked_step_count])
