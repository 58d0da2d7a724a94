"""TECA as a model: an enhancer, two classifier passes and a switch, with a classifier's interface.

Reference: Enomoto et al., "Test-time Adaptation Meets Image Enhancement: Improving Accuracy via
Uncertainty-aware Logit Switching", 2024.
"""

from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp
from flax import struct, traverse_util

from tecajax.core.branches import Branch
from tecajax.core.chunked_enhancer import enhance_in_chunks
from tecajax.core.switch import is_enhanced_more_confident, select_rows
from tecajax.errors import InputError, check_choice
from tecajax.models.model import ForwardResult, Model, Params
from tecajax.models.normalization import Normalization, Statistics
from tecajax.runtime.collectives import Devices

Update = Literal["both", "classifier", "enhancer"]

MAX_UNCHUNKED_BATCH_ELEMENTS = 2**22  # In array elements. The enhancer may split a larger batch.


class Outputs(NamedTuple):
    """A pipeline's outputs: one row per image of the global batch, from the selected branch.

    Attributes:
      logits: The float32 logits, of shape (images, classes).
      features: The input of the classifier's head, or `None` if it has no head.
      taps: The outputs of the requested inner modules, by path.
      use_enhanced: Whether each image's row comes from the enhanced image.
      statistics: The statistics that BatchNorm used, by `Branch.statistics_key`, not by image.
    """

    logits: jax.Array
    features: jax.Array | None
    taps: dict[str, jax.Array]
    use_enhanced: jax.Array
    statistics: Params | None = None


class Pipeline(struct.PyTreeNode):
    """The source models, and the forward pass through them. Adaptation never modifies it.

    Attributes:
      classifier: The source classifier.
      enhancer: The source enhancer, or `None` without TECA.
      classifier_statistics: The normalisation mode of the classifier's passes.
      enhancer_statistics: The normalisation mode of the enhancer's pass.
      logit_switching: If false, only the enhanced images are classified.
      update: Which of the two models may adapt.
      frozen_norm_paths: The paths of the BatchNorm layers that always use their stored statistics.
      auxiliary: The flow or head that computes the method's loss, if the method has one.
      flow: The flow that computes `Info.shift`, if there is one.
    """

    classifier: Model
    enhancer: Model | None
    classifier_statistics: Statistics = struct.field(pytree_node=False, default="stored")
    enhancer_statistics: Statistics = struct.field(pytree_node=False, default="stored")
    logit_switching: bool = struct.field(pytree_node=False, default=True)
    update: Update = struct.field(pytree_node=False, default="both")
    frozen_norm_paths: tuple[str, ...] = struct.field(pytree_node=False, default=())
    auxiliary: Model | None = None
    flow: Model | None = None

    @classmethod
    def from_models(
        cls,
        classifier: Model,
        enhancer: Model | None,
        statistics: Statistics,
        logit_switching: bool,
        fbns: bool,
        update: Update,
    ) -> Pipeline:
        """Builds the pipeline of a method that uses `statistics`. `init` documents the options."""
        check_choice("update", update, ("both", "classifier", "enhancer"))
        if enhancer is None and (update == "enhancer" or not logit_switching):
            option = "update='enhancer'" if logit_switching else "logit_switching=False"
            raise InputError(f"{option} needs an enhancer: give one, or drop the option.")
        classifier_mode: Statistics = "stored" if update == "enhancer" else statistics
        enhancer_mode: Statistics = "stored" if fbns or update == "classifier" else statistics
        return cls(classifier, enhancer, classifier_mode, enhancer_mode, logit_switching, update)

    @property
    def num_classes(self) -> int:
        assert self.classifier.network.num_classes is not None
        return self.classifier.network.num_classes

    def get_adaptable_models(self) -> dict[str, Model]:
        """Returns the models whose parameters may adapt, by their key in `State.params`."""
        models = {"classifier": self.classifier, "enhancer": self.enhancer}
        models = {role: model for role, model in models.items() if self.update in ("both", role)}
        models["auxiliary"] = self.auxiliary
        return {role: model for role, model in models.items() if model is not None}

    def get_source_params(self, params: Params) -> Params:
        """Returns the source values of the parameters in the subtree `params`."""
        models = {role: model.params for role, model in self.get_adaptable_models().items()}
        source = traverse_util.flatten_dict(models)
        paths = traverse_util.flatten_dict(params)
        return traverse_util.unflatten_dict({path: source[path] for path in paths})

    def sort_parameter_paths(self, paths: Iterable[tuple[str, ...]]) -> list[tuple[str, ...]]:
        """Sorts paths in `State.params` by the call order of their layers, each bias last."""
        models = {"enhancer": self.enhancer, "classifier": self.classifier}
        layers = [(r, path) for r, m in models.items() if m for path, _ in m.network.layers]
        indices = {layer: index for index, layer in enumerate(layers)}

        def get_position(path: tuple[str, ...]) -> tuple[Any, ...]:
            index = indices.get((path[0], "/".join(path[1:-1])), -1)
            return path[0] != "enhancer", index, path[-1] == "bias", path

        return sorted(paths, key=get_position)

    def get_source_statistics(self) -> Params:
        """Returns the stored statistics of each branch that adapts its statistics."""
        branches = [branch for branch in self._list_branches() if branch.statistics != "stored"]
        return {branch.statistics_key: branch.model.batch_stats for branch in branches}

    @property
    def stream(self) -> Params | None:
        """The enhancer's stream statistics, or `None` if it has none or is frozen."""
        enhancer = self.get_adaptable_models().get("enhancer")
        return (enhancer and enhancer.stream) or None

    def extract_classifier(
        self, statistics: Statistics, frozen_norm_paths: tuple[str, ...] = ()
    ) -> Pipeline:
        """Returns a pipeline of the classifier alone, in the normalisation mode `statistics`."""
        return Pipeline(self.classifier, None, statistics, frozen_norm_paths=frozen_norm_paths)

    def __call__(
        self,
        params: Params,
        pixels: jax.Array,
        mask: jax.Array,
        devices: Devices,
        taps: tuple[str, ...] = (),
        moving: Params | None = None,
        batch_weight: jax.Array | None = None,
    ) -> tuple[Outputs, Params]:
        """Runs every branch on this device's images, and gathers the outputs of all devices.

        Args:
          params: The adapted parameters by role, which override the source weights.
          pixels: This device's NHWC images, as floats in [0, 1].
          mask: One boolean per image, false to exclude it from batch statistics.
          devices: The devices that share the batch.
          taps: The paths of the classifier's inner modules whose outputs to return.
          moving: Replaces the stored statistics. It has the structure of `get_source_statistics()`.
          batch_weight: The weight, in [0, 1], with which each pass updates `moving`, the pass on
            the original images first. `None` leaves `moving` unchanged.

        Returns:
          The outputs, and the statistics that BatchNorm used.
        """
        chex.assert_shape(mask, pixels.shape[:1])
        branches = {branch.name: branch for branch in self._list_branches()}
        batch_stats = dict(moving or {})
        weight = 1.0 if batch_weight is None else batch_weight

        def run_branch(name: str, pixels: jax.Array, taps: tuple[str, ...] = ()) -> ForwardResult:
            branch = branches[name]
            model = branch.model.with_params(params.get(branch.role, {}))
            model = model.with_batch_stats(batch_stats.get(branch.statistics_key, {}))
            statistics = branch.choose_statistics(batch_weight)
            normalization = Normalization(statistics, mask, devices, weight, self.frozen_norm_paths)
            result = model.apply(pixels, normalization, taps)
            if statistics != "stored":
                batch_stats[branch.statistics_key] = result.batch_stats
            return result

        def classify_images(name: str, pixels: jax.Array) -> Outputs:
            result = run_branch(name, pixels, taps)
            return Outputs(result.output.astype(jnp.float32), result.features, result.taps, mask)

        def enhance_images(pixels: jax.Array) -> jax.Array:
            return run_branch("enhancer", pixels).output

        if self.enhancer is None:
            enhanced_pixels = None
        elif self.enhancer_statistics == "stored" and pixels.size > MAX_UNCHUNKED_BATCH_ELEMENTS:
            enhanced_pixels = enhance_in_chunks(enhance_images, pixels, params.get("enhancer"))
        else:
            enhanced_pixels = enhance_images(pixels)
        outputs = self.switch_passes(classify_images, pixels, enhanced_pixels)
        return devices.gather(outputs), batch_stats

    def switch_passes(
        self,
        classify: Callable[[str, jax.Array], Outputs],
        pixels: jax.Array,
        enhanced_pixels: jax.Array | None,
    ) -> Outputs:
        """Calls `classify(name, pixels)` for each classifier pass, and applies the switch.

        `classify` returns the mask as `use_enhanced`. `enhanced_pixels` is `None` without TECA.
        """
        if enhanced_pixels is not None and not self.logit_switching:
            return classify("enhanced", enhanced_pixels)
        original = classify("classifier", pixels)
        original = original._replace(use_enhanced=original.use_enhanced & False)
        if enhanced_pixels is None:
            return original
        enhanced = classify("enhanced", enhanced_pixels)
        use_enhanced = is_enhanced_more_confident(original.logits, enhanced.logits)
        return select_rows(use_enhanced, enhanced, original)

    def list_classifier_passes(self) -> list[str]:
        """Returns the `Branch.name` of each pass of the classifier."""
        return [branch.name for branch in self._list_branches() if branch.role == "classifier"]

    def _list_branches(self) -> list[Branch]:
        original = Branch("classifier", self.classifier, self.classifier_statistics)
        if self.enhancer is None:
            return [original]
        enhancer = Branch("enhancer", self.enhancer, self.enhancer_statistics)
        return [original] * self.logit_switching + [enhancer, original._replace(name="enhanced")]


def check_roles(classifier: Model, enhancer: Model | None) -> None:
    """Raises `InputError` unless each model is a `Model` of the kind that its argument names."""
    for role, model in (("classifier", classifier), ("enhancer", enhancer)):
        if not isinstance(model, Model) and (role == "classifier" or model is not None):
            raise InputError(
                f"The {role} is a {type(model).__name__}, not a Model: "
                f"make one with load_{role}, from_flax, from_nnx or from_function."
            )
        if model is not None and model.kind not in ("classifier", "enhancer"):
            raise InputError(f"{model.metadata.name} is a flow or a head: give the {role} itself.")
    if classifier.kind != "classifier":
        raise InputError(
            f"{classifier.metadata.name} returns images: a classifier must return one row of "
            "logits per image."
        )
    if enhancer is not None and enhancer.kind != "enhancer":
        raise InputError(
            f"The enhancer {enhancer.metadata.name} returns logits: an enhancer must return "
            "images of its input's shape."
        )
