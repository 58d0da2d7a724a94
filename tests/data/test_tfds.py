import io
import json
import sys

import numpy as np
import pytest
import tensorflow_datasets as tfds

from tecajax import InputError, load_classifier
from tecajax.cli.main import main
from tecajax.data.corruptions.digital import encode_image
from tecajax.data.datasets.clean import open_clean_dataset
from tecajax.data.labels import map_labels
from tests.files import read_demo_examples

LABEL_NAMES = ["t-shirt_top", "trouser", "pullover", "dress", "coat"]
LABEL_NAMES += ["sandal", "shirt", "sneaker", "bag", "ankle_boot"]


class TinyFashion(tfds.core.GeneratorBasedBuilder):
    """Grey images, with an unlabelled test split as ImageNet has."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "image": tfds.features.Image(shape=(32, 32, 1)),
            "label": tfds.features.ClassLabel(names=LABEL_NAMES),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {split: self._generate_examples(split) for split in ("train", "validation", "test")}

    def _generate_examples(self, split):
        for index, (image, label) in enumerate(read_demo_examples(12)):
            # Encoding an array would need TensorFlow.
            file = io.BytesIO(encode_image(image[..., 0], "PNG"))
            yield index, {"image": file, "label": -1 if split == "test" else int(label)}


@pytest.fixture(scope="module")
def tfds_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tfds")
    config = tfds.download.DownloadConfig(try_download_gcs=False)
    with pytest.MonkeyPatch.context() as patch:  # Otherwise TFDS looks for the data set online.
        patch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
        builder = TinyFashion(data_dir=directory, file_format="array_record")
        builder.download_and_prepare(download_config=config)
    return directory


def test_prepared_data_set_is_read_without_tensorflow(tfds_directory):
    images = open_clean_dataset("tfds:tiny_fashion", tfds_directory, "test")
    examples = sorted((e.image.tobytes(), e.class_name) for e in map(images.read, images.names))
    assert examples == sorted(
        (np.asarray(image).tobytes(), label) for image, label in read_demo_examples(12)
    )
    assert "tensorflow" not in sys.modules


def test_eata_reads_source_images_from_the_training_split(tfds_directory, tmp_path):
    data = ["--dataset=tfds:tiny_fashion", f"--data-dir={tfds_directory}"]
    main(["ctta", *data, "--model=demo", "--corruptions=clean", f"--output={tmp_path}"])
    (run,) = json.loads((tmp_path / "results.json").read_text())["runs"]
    assert run["fisher"]["images"] == 12 and run["mean_error"] < 50


def test_label_names_are_matched_to_the_class_names(tfds_directory, tmp_path):
    images, classifier = (
        open_clean_dataset("tfds:tiny_fashion", tfds_directory, "test"),
        load_classifier("demo"),
    )
    (tmp_path / "names").write_text("\n".join(LABEL_NAMES[::-1]))
    assert list(map_labels(images, classifier).values()) == list(range(10))
    assert (
        list(map_labels(images, classifier, tmp_path / "names").values()) == list(range(10))[::-1]
    )


@pytest.mark.parametrize("name", ["cifar10", "no such/set"])
def test_unprepared_data_set_error_gives_the_build_command(tfds_directory, name):
    with pytest.raises(
        InputError, match=f"tfds build {name} --file_format=array_record.*TensorFlow"
    ):
        open_clean_dataset(f"tfds:{name}", tfds_directory, "test")
