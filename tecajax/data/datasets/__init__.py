"""The data sets that commands open by name. Importing a data set's module registers it."""

from tecajax.data.datasets import cifar, directory, fashion_mnist, imagenet, real_shifts, tfds

__all__ = ["cifar", "directory", "fashion_mnist", "imagenet", "real_shifts", "tfds"]
