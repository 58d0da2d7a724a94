import gzip
import pickle

import numpy as np
import pytest

from tecajax import InputError
from tecajax.assets import ASSETS
from tecajax.data.datasets.clean import open_clean_dataset
from tecajax.data.datasets.fashion_mnist import open_demo
from tecajax.data.datasets.registry import DATASETS, DatasetRequest

IMAGES = np.random.default_rng(0).integers(256, size=(10, 32, 32, 3), dtype=np.uint8)
ROWS = IMAGES.transpose(0, 3, 1, 2).reshape(10, -1)
LABELS = np.arange(10, dtype=np.uint8)[::-1]


def open_cifar10_c(root, corruption, severity):
    request = DatasetRequest("cifar10_c", root, sample_count=2)
    (images,), _ = DATASETS["cifar10_c"].open_corrupted(request, [(corruption, severity)])
    return images


def assert_examples_equal(images, expected, labels):
    examples = [images.read(name) for name in images.names]
    np.testing.assert_array_equal([example.image for example in examples], expected)
    assert [int(example.class_name) for example in examples] == list(labels)


def test_cifar_c_selects_a_severity_and_rejects_invalid_files(tmp_path):
    (directory := tmp_path / "CIFAR-10-C").mkdir()
    np.save(directory / "fog.npy", IMAGES)
    np.save(directory / "labels.npy", np.tile([7, 3], 5))
    for root in (tmp_path, directory):
        assert_examples_equal(open_cifar10_c(root, "fog", 4), IMAGES[6:8], [7, 3])
    with pytest.raises(InputError, match=r"no file .*snow\.npy"):
        open_cifar10_c(directory, "snow", 4)
    (directory / "fog.npy").write_bytes((directory / "fog.npy").read_bytes()[:-5])
    with pytest.raises(InputError, match="damaged"):
        open_cifar10_c(directory, "fog", 4)


def test_cifar_binary_and_python_versions_are_read(tmp_path):
    np.column_stack([LABELS, ROWS]).tofile(tmp_path / "test_batch.bin")
    assert_examples_equal(open_clean_dataset("cifar10", tmp_path, "test"), IMAGES, LABELS)
    np.column_stack([LABELS * 0, LABELS, ROWS]).tofile(tmp_path / "train.bin")
    assert_examples_equal(open_clean_dataset("cifar100", tmp_path, "train"), IMAGES, LABELS)
    batch = {"data": ROWS, "fine_labels": LABELS.tolist()}
    (tmp_path / "test").write_bytes(pickle.dumps(batch, protocol=4))
    assert_examples_equal(open_clean_dataset("cifar100", tmp_path, "test"), IMAGES, LABELS)


def test_cifar_pickle_cannot_execute_code(tmp_path):
    class FileCreator:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / "test_batch").write_bytes(pickle.dumps(FileCreator()))
    with pytest.raises(InputError, match="is not CIFAR-10"):
        open_clean_dataset("cifar10", tmp_path, "test")
    assert not (tmp_path / "ran").exists()


def test_fashion_mnist_is_padded_to_the_cifar_shape(tmp_path):
    grey = IMAGES[:, :28, :28, 0]
    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + grey.tobytes()))
    (tmp_path / "t10k-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + LABELS.tobytes()))
    expected = np.zeros_like(IMAGES)
    expected[:, 2:30, 2:30] = grey[..., None]
    assert_examples_equal(open_clean_dataset("fashion_mnist", tmp_path, "test"), expected, LABELS)


def test_demo_assets_are_under_6_mb():
    assert (len(open_demo("test")), len(open_demo("train"))) == (5000, 2000)
    assert sum(path.stat().st_size for path in ASSETS.glob("demo-*")) < 6e6
