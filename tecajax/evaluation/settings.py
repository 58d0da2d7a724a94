"""The settings of each kind of experiment.

Each field is a flag, and its docstring is the flag's help. The help adds every default other than
`None`, so only the docstring of a field that defaults to `None` states a default. Field names are
stored as keys of results.json and experiment.json.
"""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

from tecajax.runtime.limits import MAX_IMAGE_SIZE, MAX_SEED

_PATH_FIELDS = (
    *("directory", "data_dir", "source_dir", "frost_dir", "image_list", "class_names"),
    *("model", "enhancer", "flow"),
)
_UNRECORDED_FIELDS = (
    *("set", "workers", "config", "output", "runs", "learning_rates"),
    *("hosts", "host_index", "coordinator"),
)
OPTIONAL_FIELDS = ("domains", "mask_classes")
"""The fields of `CorruptionSettings` that are stored only when set, since 0.7.0 had neither."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class FlagSpec:
    """How the command line reads a field that is declared as `Annotated[type, FlagSpec(...)]`.

    Attributes:
      allows_zero: Whether 0 is valid. Otherwise a number must be positive.
      maximum: The largest valid number. `None` means `MAX_COUNT` or `MAX_FLOAT`, by type.
      is_positional: Whether the value is a positional argument instead of a flag.
    """

    allows_zero: bool = False
    maximum: int | None = None
    is_positional: bool = False


Seed = Annotated[int, FlagSpec(allows_zero=True, maximum=MAX_SEED)]
LearningRate = Annotated[float | None, FlagSpec(allows_zero=True)]
BitDepth = Annotated[int | None, FlagSpec(maximum=16)]
ImageSize = Annotated[int | None, FlagSpec(maximum=MAX_IMAGE_SIZE)]
WorkerCount = Annotated[int, FlagSpec(maximum=1024)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdaptationSettings:
    """The settings of every command that adapts a model."""

    method: str = "eata"
    """Comma-separated methods, each one run: a name, or module:factory for your own."""
    teca: bool = False
    """Combines each method with TECA."""
    model: str | None = None
    """The classifier: a short name, Hugging Face id, file or directory, or
    timm:ARCHITECTURE:FILE or torchvision:ARCHITECTURE:FILE. Default: demo, or resnet50 for
    photos."""
    enhancer: str | None = None
    """The enhancer: a short name, Hugging Face id, file or directory. Default: the bundled
    enhancer for the data set."""
    flow: str | None = None
    """The output of train-flow, used by TTTFlow and for each image's shift score. The demo
    includes a flow."""
    image_list: Path | None = None
    """A text file that lists the images to use, in stream order."""
    class_names: Path | None = None
    """A text file with one class name per line, in the order of the model's outputs."""
    bit_depth: BitDepth = None
    """The number of significant bits in 16-bit files that declare none, from 1 to 16."""
    batch_size: int | None = None
    """The number of images per adaptation step. Default: 64, or 200 for small images."""
    lr: LearningRate = None
    """The method's learning rate, 0 or more. Default: the published value for the image size."""
    seed: Seed = 0
    """The seed of the image order, the generated corruptions and the method's random numbers."""
    dtype: str = "float32"
    """The layers' compute type: float32 or bfloat16. Statistics, losses and updates stay in
    float32."""
    set: list[str] = dataclasses.field(default_factory=list)
    """A repeatable key=value pair. The key is a method option, optimizer, fisher_images,
    source_images, or a TECA switch (logit_switching, spus, fbns, update)."""
    workers: WorkerCount = 2
    """The number of threads that read and preprocess images. Results do not depend on it."""

    def to_record(self) -> dict[str, Any]:
        """Returns the settings that determine a result, by stored key."""
        return {key: value for key, value in vars(self).items() if key not in _UNRECORDED_FIELDS}


@dataclasses.dataclass(frozen=True, kw_only=True)
class PredictSettings(AdaptationSettings):
    """The settings of adaptation on unlabelled images."""

    directory: Annotated[Path, FlagSpec(is_positional=True)]
    """The directory of images. It is read recursively, and subdirectory names are not labels."""
    method: str = "default"
    """A method's name, or module:factory for your own. The method named default is safe on any
    stream; the others run as published."""
    model: str | None = None
    """The classifier: a short name, Hugging Face id, file or directory, or
    timm:ARCHITECTURE:FILE or torchvision:ARCHITECTURE:FILE. Default: resnet50."""
    input_size: ImageSize = None
    """The height and width that images are resized to, in pixels. Default: the model's own."""
    mean: str | None = None
    """The normalisation mean for pixels in [0, 1]: one number, or three separated by commas.
    Default: the model's own."""
    std: str | None = None
    """The normalisation standard deviation, in the format of --mean. Default: the model's own."""
    source_dir: Path | None = None
    """A directory of clean images from the training distribution, for EATA and PEA."""
    seed: Seed = 0
    """The seed of the method's random numbers."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class BenchmarkSettings(AdaptationSettings):
    """The settings of every benchmark."""

    dataset: str = "demo"
    """The data set's name. Names that end in _c are published corrupted sets; the others hold
    clean images, which are corrupted during the run."""
    data_dir: Path | None = None
    """The data set's directory."""
    samples: int | None = None
    """The number of images per corruption. Default: all, or 2,000 for the demo."""
    lr: LearningRate = None
    """The method's learning rate, 0 or more. A comma-separated list gives one run each. Default:
    the published value for the image size."""
    seed: Seed = 0
    """The seed of the image order, the generated corruptions and the method's random numbers. A
    comma-separated list gives one run each, and a report of their mean and standard deviation."""
    set: list[str] = dataclasses.field(default_factory=list)
    """A repeatable key=value pair. The key is a method option, optimizer, fisher_images,
    source_images, or a TECA switch (logit_switching, spus, fbns, update). Comma-separated values
    give one run each; for an option that is a list, put each value in brackets."""
    learning_rates: tuple[float, ...] = ()
    """The values of --lr if it lists several, in which case `lr` is None. It is not a flag."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class CorruptionSettings(BenchmarkSettings):
    """The settings of every benchmark on corrupted images."""

    source_dir: Path | None = None
    """A directory of clean images from the training distribution, for EATA and PEA."""
    frost_dir: Path | None = None
    """The directory of the original frost photos. Default: a generated texture."""
    preprocess: str = "native"
    """The preprocessing mode: native does not resize images that have the model's input size;
    paper resizes to 256 and crops to 224 again."""
    corruptions: str | None = None
    """Comma-separated corruption names, or standard (15), extra (4), all, or clean for none.
    Default: standard, or clean for imagenet_a, imagenet_r, imagenet_sketch and imagenet_v2."""
    severity: Annotated[int, FlagSpec(maximum=5)] = 5
    """The corruption severity, from 1 to 5."""
    domains: str | None = None
    """Comma-separated domains to stream in turn, without corruptions. With --dataset=folder, they
    are the subdirectories of --data-dir, laid out as domain/class/image."""
    mask_classes: bool = False
    """Restricts the classifier's logits to the classes that the data set has directories for."""

    def to_record(self) -> dict[str, Any]:
        unset_keys = [key for key in OPTIONAL_FIELDS if not getattr(self, key)]
        return {key: value for key, value in super().to_record().items() if key not in unset_keys}


@dataclasses.dataclass(frozen=True, kw_only=True)
class CttaSettings(CorruptionSettings):
    """The settings of continual test-time adaptation."""

    task: str = "standard"
    """The stream order. standard: the corruptions in sequence, with no reset. episodic: a reset
    before each corruption. diverse: ten corruption orders. gradual: severities 1 to 5 and back
    within each corruption. mixed: all images shuffled together. sorted: by class within each
    corruption. one_class: a separate run for each class. long: 100 rounds."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TttflowSettings(CttaSettings):
    """The settings of the TTTFlow paper's benchmark."""

    method: str = "source,tttflow_control,tttflow"
    task: str = "episodic"
    batch_size: int | None = 128
    """The number of images per adaptation step. TTT++ takes all images of a corruption at once."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class PttaSettings(CorruptionSettings):
    """The settings of practical test-time adaptation, where labels are temporally correlated."""

    method: str = "rotta"
    batch_size: int | None = 64
    """The number of images per adaptation step. A batch can span two corruptions."""
    concentration: float = 0.1
    """The Dirichlet sampler's concentration, above 0. Lower values give longer sequences of one
    class."""
    lose_labels: bool = False
    """Drops labels at or above the number of distinct labels, as RoTTA's sampler does. This
    dropped 16 of the TECA paper's 5,000 images."""

    def to_record(self) -> dict[str, Any]:
        return super().to_record() | {"task": "ptta"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DomainBedSettings(BenchmarkSettings):
    """The settings of leave-one-domain-out evaluation."""

    method: str = "t3a"
    """Comma-separated methods, each one run: a name, or module:factory for your own. EATA and PEA
    take the fine-tuning images as their source images."""
    model: str | None = None
    """The classifier to fine-tune, with a new head. Default: resnet50."""
    dataset: str = "pacs"
    """The data set's name."""
    image_list: Path | None = None
    """A text file of paths such as photo/dog/1.jpg, to use only those images."""
    samples: int | None = None
    """The number of images per domain, before the split. Default: all."""
    batch_size: int | None = 32
    """The number of images per adaptation step, and per training domain in a fine-tuning step."""
    seed: Seed = 0
    """The seed of the first trial. Each later trial adds 1."""
    domains: str | None = None
    """Comma-separated domains to hold out, one at a time. Default: all four."""
    trials: Annotated[int, FlagSpec(maximum=1024)] = 3
    """The number of trials, each with its own split and fine-tuning."""
    steps: int = 5001
    """The number of fine-tuning steps."""
    train_lr: float = 5e-5
    """Adam's learning rate in fine-tuning, above 0."""
    validate_every: int = 300
    """The number of steps between the checkpoints that model selection compares."""

    def to_record(self) -> dict[str, Any]:
        return super().to_record() | {"task": "domainbed"}


def remove_path_settings(record: dict[str, Any]) -> dict[str, Any]:
    """Returns `record` without its paths, so that an experiment can resume after its inputs move.

    Content hashes identify the inputs instead.
    """
    return {key: value for key, value in record.items() if key not in _PATH_FIELDS}
