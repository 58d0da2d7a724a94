"""Opens the images that `ctta` and `ptta` evaluate, before any corruption or preprocessing."""

from collections.abc import Sequence

from tecajax.data.datasets.clean import open_clean_dataset
from tecajax.data.datasets.domains import open_domain_directories
from tecajax.data.datasets.registry import CorruptedSets, DatasetRequest, Shift, get_dataset_spec
from tecajax.data.image_set import ImageSet
from tecajax.data.text_files import read_image_list
from tecajax.errors import InputError
from tecajax.evaluation.settings import CorruptionSettings


def open_stream_images(settings: CorruptionSettings, shifts: Sequence[Shift]) -> CorruptedSets:
    """Returns the stored images of each shift, or the single clean set, and their provenance.

    Args:
      settings: Determines the data set, the subset and its order.
      shifts: The distinct corruptions or domains of the stream.
    """
    dataset, data_dir, bit_depth = settings.dataset, settings.data_dir, settings.bit_depth
    spec = get_dataset_spec(dataset)
    names = read_image_list(settings.image_list) if settings.image_list else None
    sample_count = settings.samples or (None if names else spec.default_sample_count)
    request = DatasetRequest(dataset, data_dir, names, bit_depth, sample_count, settings.seed)
    if spec.open_corrupted is not None:
        return spec.open_corrupted(request, shifts)
    if settings.domains:
        domains = [name for name, _ in shifts]
        sets = open_domain_directories(request.require_data_dir(), domains, names, bit_depth)
    else:
        sets = [open_clean_dataset(dataset, data_dir, "test", names, bit_depth)]
    description = _check_image_count(sets[0], request)
    ordered = sets if names else [images.shuffle_images(settings.seed) for images in sets]
    return [images.take_first(sample_count) for images in ordered], description


def _check_image_count(images: ImageSet, request: DatasetRequest) -> dict[str, str]:
    """Describes a difference from the published count, which only an explicit subset may have."""
    expected = get_dataset_spec(request.dataset).published_image_count
    if expected in (None, len(images)):
        return {}
    mismatch = f"{'the image list' if request.names else 'it'} has {len(images)} images"
    mismatch += f", not {expected}"
    if not (request.names or request.sample_count):
        raise InputError(
            f"{images.origin} is not the published {request.dataset}: {mismatch}. Complete it, or "
            "choose a subset with --samples or --image-list."
        )
    return {"not_published": mismatch}
