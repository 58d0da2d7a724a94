"""Files on disk: miniature data sets cut from the demo, tiny models, and predictions."""

import csv
import functools
import itertools
from pathlib import Path

from PIL import Image

from tecajax.data.datasets.domainbed import LAYOUTS
from tecajax.data.datasets.fashion_mnist import open_demo
from tecajax.data.datasets.imagenet import read_robustbench_list
from tecajax.storage.model_files import save_model
from tests import toy


@functools.cache
def read_demo_examples(count):
    demo = open_demo("test")
    return [demo.read(name) for name in demo.names[:count]]


def save_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(path)
    return path


def write_class_directories(root, count=24):
    """Writes class directories named by label index. Returns the images' names."""
    names = [f"{label}/{index}.png" for index, (_, label) in enumerate(read_demo_examples(count))]
    for name, (image, _) in zip(names, read_demo_examples(count), strict=True):
        save_image(root / name, image)
    return names


def write_domains(parent, dataset, per_class=2):
    """Writes a DomainBed data set in its published layout. Returns its directory."""
    layout = LAYOUTS[dataset]
    pool = itertools.cycle(read_demo_examples(200))
    for indices in itertools.product(layout.domains, range(layout.class_count), range(per_class)):
        path = "{}/class{}/{}.png".format(*indices)
        save_image(parent / layout.directory_name / path, next(pool).image[:, 2:])
    return parent / layout.directory_name


def write_imagenet_c(root, corruptions, severities, count):
    """Writes distinct images under RobustBench's first names, in ImageNet-C's layout."""
    pool = itertools.cycle(read_demo_examples(997))
    for corruption, severity in itertools.product(corruptions, severities):
        for name in read_robustbench_list()[:count]:
            save_image(root / corruption / str(severity) / name, next(pool).image)


def write_tiny_model(path, module, size=32):
    model = toy.wrap_module(module, (1, size, size, 3), input_size=size)
    save_model(path, model)
    return path


def read_prediction_rows(run, output="out"):
    with Path(output, run["predictions"]).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
