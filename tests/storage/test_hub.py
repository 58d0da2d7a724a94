"""Hugging Face's client, against a mock transport."""

import hashlib

import httpx2
import huggingface_hub
import pytest
from huggingface_hub.utils._http import default_client_factory

import tecajax
from tecajax.storage.model_files import save_model
from tests.storage.pytorch_checkpoints import (
    build_resnet_state,
    build_vit_state,
    write_checkpoint,
    write_shards,
)

REPOSITORY_ID = "owner/repository"


class MockHub:
    """Serves the files in `directory`, except those whose name ends in `failing_suffix`."""

    def __init__(self, directory):
        self.directory = directory
        self.failing_suffix = None
        self.status, self.error_code = 503, ""

    def handle_request(self, request):
        path = self.directory / request.url.path.rpartition("/")[2]
        headers = {"X-Repo-Commit": "0" * 40}
        if self.failing_suffix is not None and path.name.endswith(self.failing_suffix):
            return httpx2.Response(self.status, headers={"X-Error-Code": self.error_code})
        if not path.is_file():
            return httpx2.Response(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        content = path.read_bytes()
        headers["ETag"] = hashlib.sha256(content).hexdigest()
        return httpx2.Response(200, headers=headers, content=content)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    mock = MockHub(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    transport = httpx2.MockTransport(mock.handle_request)
    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=transport))
    yield mock
    huggingface_hub.set_client_factory(default_client_factory)


def load_online_and_from_cache(hub):
    model = tecajax.load_classifier(REPOSITORY_ID)
    hub.failing_suffix = ""
    assert tecajax.load_classifier(REPOSITORY_ID).metadata == model.metadata
    return model


def test_model_file_needs_no_config(hub):
    expected = tecajax.load_classifier("demo")
    save_model(hub.directory / "model.safetensors", expected)
    assert load_online_and_from_cache(hub).compute_fingerprint() == expected.compute_fingerprint()


def test_head_is_downloaded_from_classifier_repository(hub):
    save_model(hub.directory / "head.safetensors", tecajax.load_flow("demo"))
    with pytest.raises(tecajax.InputError, match="is a flow"):
        tecajax.load_head(REPOSITORY_ID)


def test_missing_preprocessor_config_gives_defaults(hub):
    write_checkpoint(hub.directory, build_vit_state(), config={"model_type": "vit"})
    assert load_online_and_from_cache(hub).mean.tolist() == [0.5] * 3


def test_shards_and_preprocessor_config_are_downloaded(hub):
    write_shards(hub.directory, build_resnet_state())
    (hub.directory / "preprocessor_config.json").write_text('{"size": 48}')
    assert load_online_and_from_cache(hub).metadata.input_size == 48


@pytest.mark.parametrize("filename", ["config.json", "preprocessor_config.json"])
def test_unreachable_config_is_not_replaced_by_defaults(filename, hub):
    write_checkpoint(
        hub.directory, config={"model_type": "resnet"}, preprocessor_config={"size": 8}
    )
    hub.failing_suffix = filename
    with pytest.raises(tecajax.InputError, match=f"{filename} is not cached.*503"):
        tecajax.load_classifier(REPOSITORY_ID)


@pytest.mark.parametrize(
    ("status", "error_code", "message"),
    [
        (401, "GatedRepo", "is gated.*hf auth login"),
        (403, "GatedRepo", "is gated"),
        (429, "", "rate-limited.*Retry later"),
        (401, "RepoNotFound", "does not exist or is private"),
        (404, "EntryNotFound", "has no file model.safetensors"),
        (404, "", "has no file model.safetensors"),
        (500, "", "HTTP 500. Retry later"),
    ],
)
def test_failures_are_distinguished(status, error_code, message, hub):
    hub.failing_suffix, hub.status, hub.error_code = "", status, error_code
    with pytest.raises(tecajax.InputError, match=message):
        tecajax.load_classifier(REPOSITORY_ID)
