import pytest

from tecajax.networks.classifiers.resnet import ResNet
from tests.files import write_tiny_model


@pytest.fixture(scope="session")
def tiny_model_path(tmp_path_factory):
    """A one-block ResNet for the demo's images. It compiles faster than the demo's classifier."""
    path = tmp_path_factory.mktemp("models") / "tiny.safetensors"
    return write_tiny_model(path, ResNet((1,), num_classes=10, width=4))
