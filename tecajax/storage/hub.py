"""Downloads checkpoints from Hugging Face, or reads its cache when the hub is unavailable."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from tecajax.errors import InputError, summarize_error
from tecajax.networks.publisher_config import ConfigSection
from tecajax.storage.model_files import is_model_file
from tecajax.storage.pytorch.checkpoint_files import INDEX_SUFFIX, WEIGHTS_FILES, read_shard_index
from tecajax.storage.pytorch.image_processor_config import PREPROCESSOR_FILE, PROCESSOR_FILE
from tecajax.storage.pytorch.published_config import CONFIG_FILE
from tecajax.storage.pytorch.timm_config import has_timm_preprocessing

_TIMEOUT_SECONDS = 10


def download_checkpoint(repository_id: str, filenames: Sequence[str] = WEIGHTS_FILES) -> Path:
    """Returns the local path of the first of `filenames` that the repository has.

    Its shards and config files are downloaded to the same directory.
    """
    repository = _Repository(repository_id)
    path = repository.fetch_first_file(filenames)
    if path.name.endswith(INDEX_SUFFIX):
        for filename in read_shard_index(path):
            repository.fetch_first_file([filename])
    elif is_model_file(path):
        return path
    repository.fetch_optional_files([CONFIG_FILE])
    config = ConfigSection.from_file(path.parent / CONFIG_FILE)
    if not has_timm_preprocessing(config):
        # transformers always writes `model_type`, so another config implies no image processor.
        may_be_transformers = "model_type" in config or not config.path.exists()
        repository.fetch_optional_files(
            [PREPROCESSOR_FILE, PROCESSOR_FILE], strict=may_be_transformers
        )
    return path


class _Repository:
    """A model repository. After the first failed request, only the local cache is read."""

    def __init__(self, repository_id: str) -> None:
        from huggingface_hub.utils import validate_repo_id

        try:
            validate_repo_id(repository_id)
        except ValueError as error:
            raise InputError(
                f"{repository_id} is neither a path nor a valid Hugging Face id: check the name."
            ) from error
        self._id = repository_id
        self._failure: str | None = None
        self._absent_filenames: set[str] = set()

    def fetch_first_file(self, filenames: Sequence[str]) -> Path:
        """Returns the path of the first file that exists."""
        for fetch in (self._download_file, self._find_in_cache):
            if path := next(filter(None, map(fetch, filenames)), None):
                return path
        self._raise_error(
            self._failure or f"it has no file {' or '.join(filenames)}. Check the name"
        )

    def fetch_optional_files(self, filenames: Sequence[str], strict: bool = True) -> None:
        """Fetches the files that exist. If `strict`, finding none requires known absence."""
        paths = [self._download_file(name) or self._find_in_cache(name) for name in filenames]
        if strict and not any(paths) and (unknown := set(filenames) - self._absent_filenames):
            self._raise_error(f"{min(unknown)} is not cached, and {self._failure}")

    def _download_file(self, filename: str) -> Path | None:
        import huggingface_hub as hub  # Slow to import, and not needed for local weights.

        if self._failure:
            return None
        try:
            # One request without retries avoids half a minute of backoff when offline. For an
            # absent file, the download still runs: it records the absence in the cache.
            with contextlib.suppress(hub.errors.RemoteEntryNotFoundError):
                url = hub.hf_hub_url(self._id, filename)
                hub.get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS)
            return Path(hub.hf_hub_download(self._id, filename))
        except Exception as error:  # The client raises its transport's exception types too.
            self._failure = _describe_failure(error)
            if self._failure is None:
                self._absent_filenames.add(filename)
            return None

    def _find_in_cache(self, filename: str) -> Path | None:
        import huggingface_hub as hub

        cached = hub.try_to_load_from_cache(self._id, filename)
        if cached is hub._CACHED_NO_EXIST:
            self._absent_filenames.add(filename)
        return Path(cached) if isinstance(cached, str) else None

    def _raise_error(self, failure: str) -> NoReturn:
        raise InputError(
            f"Cannot download {self._id} from Hugging Face: {failure}, or give the path of a "
            "local copy."
        )


def _describe_failure(error: BaseException) -> str | None:
    """Returns the cause and the remedy, or `None` if only the requested file does not exist."""
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        return "the repository is gated. Request access on its page and run `hf auth login`"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "the repository does not exist or is private. Check the name, run `hf auth login`"
    if isinstance(error, errors.HfHubHTTPError):
        match status := error.response.status_code:
            case 404:
                return None
            case 429:
                return "requests are rate-limited (HTTP 429). Retry later, run `hf auth login`"
            case 401 | 403:
                return f"access is denied (HTTP {status}). Check the name, run `hf auth login`"
        return f"the server returned HTTP {status}. Retry later"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "network access is disabled. Unset HF_HUB_OFFLINE"
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return (
            f"the transfer failed ({summarize_error(error)}). Check the cache directory and retry"
        )
    return f"the network request failed ({summarize_error(error)}). Check the connection"
