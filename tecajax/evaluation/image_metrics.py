"""The per-image metrics of a run."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from tecajax.core.adaptation import Info
from tecajax.evaluation.stream import Stream


@dataclasses.dataclass(frozen=True)
class ImageMetrics:
    """One array per metric, in stream order. The field names are the keys in progress files.

    Attributes:
      segment: The index of the image's segment.
      image: The index of the image in that segment.
      label: The true class, or a negative value for a masked image.
      prediction: The predicted class, or −1 if the logits were not finite.
      use_enhanced: Whether the prediction came from the enhanced image.
      updated: True at the last image of each step that updated the parameters.
      restarted: True at the last image of each step that reset the parameters.
      collapsed: Whether the run was collapsed at the image's step.
      confidence: The largest predicted probability.
      entropy: The entropy of the prediction, in nats.
      trust: The weight of the adapted model in the prediction.
      shift: The flow's shift score, or NaN without a flow.
      seconds: The image's share of its step's wall time, or NaN until it is processed.
      step_seconds: `seconds` without data loading, or NaN in a step that includes compilation.
    """

    segment: np.ndarray
    image: np.ndarray
    label: np.ndarray
    prediction: np.ndarray
    use_enhanced: np.ndarray
    updated: np.ndarray
    restarted: np.ndarray
    collapsed: np.ndarray
    confidence: np.ndarray
    entropy: np.ndarray
    trust: np.ndarray
    shift: np.ndarray
    seconds: np.ndarray
    step_seconds: np.ndarray

    @classmethod
    def from_arrays(cls, stored: Mapping[str, np.ndarray], stream: Stream) -> ImageMetrics:
        """Takes the metrics from `stored`, and allocates those that it lacks for `stream`."""
        segment, image = np.concatenate([block.entries for block in stream.blocks]).T.copy()
        fill_values: dict[str, float] = {"label": 0, "prediction": 0}
        fill_values |= dict.fromkeys(("use_enhanced", "updated", "restarted", "collapsed"), False)
        names = [field.name for field in dataclasses.fields(cls)]
        arrays = {name: np.full(len(stream), fill_values.get(name, np.nan)) for name in names}
        arrays |= {"segment": segment, "image": image}
        return cls(**{name: stored.get(name, array) for name, array in arrays.items()})

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns the arrays by their keys in a progress file."""
        return dict(vars(self))

    @property
    def has_shift(self) -> bool:
        """Whether a flow scored the images."""
        return not np.isnan(self.shift).all()

    @property
    def is_processed(self) -> np.ndarray:
        return ~np.isnan(self.seconds)

    @property
    def has_prediction(self) -> np.ndarray:
        """True for each image that was not masked and had finite logits."""
        return (self.label >= 0) & (self.prediction >= 0)

    def record_step(self, rows: slice, info: Info, labels: np.ndarray) -> None:
        """Fills `rows` from a step's `info`, which may be padded, and its unpadded `labels`."""
        row_count = len(labels)
        logits = np.asarray(info.logits[:row_count])
        self.label[rows] = labels
        self.prediction[rows] = np.where(np.isfinite(logits).all(1), logits.argmax(1), -1)
        with np.errstate(invalid="ignore"):
            shifted = logits - logits.max(1, keepdims=True)
            weights = np.exp(shifted)
            total = weights.sum(1)
            self.confidence[rows] = 1 / total
            self.entropy[rows] = np.log(total) - (weights * shifted).sum(1) / total
        self.use_enhanced[rows] = info.use_enhanced[:row_count]
        self.updated[rows.stop - 1] = info.updated
        self.restarted[rows.stop - 1] = info.restarted
        self.trust[rows] = info.trust
        self.shift[rows] = np.nan if info.shift is None else info.shift[:row_count]
