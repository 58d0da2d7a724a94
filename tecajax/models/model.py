"""`Model`: a network with its weights, taking pixels in [0, 1]."""

import dataclasses
import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import flax.errors
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct, traverse_util
from jax.typing import ArrayLike

from tecajax.errors import InputError, check_choice, summarize_error
from tecajax.models.network import Edits, ForwardResult, ModelKind, Network, Params, PassOptions
from tecajax.models.normalization import STREAM, Normalization
from tecajax.models.pixels import check_images, to_pixels
from tecajax.runtime.collectives import Devices

DTYPES = ("float32", "bfloat16")


@dataclasses.dataclass(frozen=True)
class FeatureSpec:
    """The intermediate feature that a flow or a self-supervised head takes as input.

    Attributes:
      layer: The path of the module that outputs the feature, or `None` for the input of the head.
      shape: The shape of one image's feature.
      extractor: The paths of the modules that run before the feature is complete.
      classifier: The name of the classifier that computes the feature.
      fingerprint: That classifier's `Model.compute_fingerprint()`.
    """

    layer: str | None
    shape: tuple[int, ...]
    extractor: tuple[str, ...]
    classifier: str
    fingerprint: str

    @property
    def taps(self) -> tuple[str, ...]:
        return () if self.layer is None else (self.layer,)


@dataclasses.dataclass(frozen=True)
class ModelMetadata:
    """The properties of a model other than its weights and structure. Results record them.

    Attributes:
      name: The name or path that the model was loaded by.
      sha256: The hexadecimal SHA-256 of its weights file.
      input_size: The height and width of the images that it expects, in pixels.
      crop_fraction: The fraction of an image's shorter edge that the evaluation crop keeps.
      classes: The name of the class directory for each output index.
      names: The display name of each output, if the model's publisher provides them.
      blind: Whether an enhancer was trained without the test corruptions or approximations of them.
      recipe: The training configuration, as JSON.
      feature_spec: The input feature of a flow or a head.
      interpolation: The name of Pillow's resampling filter for resizing, in lower case.
      crop_mode: "center" resizes the shorter edge, "border" the longer edge, and "squash" both.
      crop_rounding: How an odd crop margin is halved: "nearest" as in torchvision and timm, or
        "floor" as in transformers.
      resize_rounding: How `input_size / crop_fraction` is rounded to pixels: "nearest", or "floor"
        as in timm and transformers.
      origin: The tensor names, dtypes and config files of the PyTorch checkpoint that the model was
        loaded from, as JSON.
    """

    name: str = "model"
    sha256: str | None = None
    input_size: int | None = None
    crop_fraction: float = 1.0
    classes: tuple[str, ...] | None = None
    blind: bool | None = None
    recipe: str | None = None
    names: tuple[str, ...] | None = None
    feature_spec: FeatureSpec | None = None
    interpolation: str = "bilinear"
    crop_mode: str = "center"
    crop_rounding: str = "nearest"
    resize_rounding: str = "nearest"
    origin: str | None = dataclasses.field(default=None, repr=False)

    @property
    def image_size(self) -> int:
        """`input_size`, or ImageNet's 224 if that is `None`."""
        return self.input_size or 224


class Model(struct.PyTreeNode):
    """A network with its weights, preprocessing and metadata. It is an immutable pytree.

    Create one with a `load_` or a `from_` function, and call it on a batch of images.

    Attributes:
      variables: The Flax variable collections, such as "params" and "batch_stats".
      mean: The per-channel value subtracted from pixels in [0, 1], or `None`.
      std: The per-channel divisor applied after `mean`, or `None`.
      network: The static structure, including `num_classes` and the path of the `head`.
      metadata: The name, input size, class names and provenance.
    """

    variables: Params
    mean: jax.Array | None
    std: jax.Array | None
    network: Network = struct.field(pytree_node=False)
    metadata: ModelMetadata = struct.field(pytree_node=False, default=ModelMetadata())

    def __call__(self, images: ArrayLike) -> jax.Array:
        """Runs the model on its stored statistics, compiled once per batch shape.

        Args:
          images: A non-empty NHWC batch, as uint8 or as floats in [0, 1].

        Returns:
          A classifier's logits, of shape (N, classes), or an enhancer's unclamped float pixels.
        """
        return _compute_output(self, check_images(images))

    @property
    def kind(self) -> ModelKind:
        """One of "classifier", "enhancer", "flow", "rotation head" and "contrastive head"."""
        return self.network.kind

    @property
    def params(self) -> Params:
        """The "params" collection."""
        return self.variables.get("params", {})

    @property
    def batch_stats(self) -> Params:
        """The stored statistics of the BatchNorm layers."""
        return self.variables.get("batch_stats", {})

    @property
    def stream(self) -> Params:
        """The stream statistics, which are empty unless the network has a `StreamMean` layer."""
        return self.variables.get(STREAM, {})

    def compute_fingerprint(self) -> str:
        """Returns 16 hexadecimal digits of the SHA-256 of the variables, `mean` and `std`."""
        return hash_arrays(jax.tree.leaves(self))[:16]

    def get_head_params(self) -> Params:
        """Returns the kernel and any bias of the dense layer that outputs the logits.

        Both have one column per class. A single logit's column w becomes [−w/2, w/2], which has
        the same softmax as [0, w] and gives each class a direction.
        """
        network, stored = self.network, self._get_stored_head_params()
        kernel = stored[network.head_kernel_name]
        params = {"kernel": kernel.reshape(-1, kernel.shape[-1])}
        params |= {"bias": stored["bias"]} if "bias" in stored else {}
        if network.has_single_logit:
            return {name: jnp.concatenate([-x, x], -1) / 2 for name, x in params.items()}
        if network.class_indices:
            return {name: x[..., np.array(network.class_indices)] for name, x in params.items()}
        return params

    def with_head_kernel(self, kernel: jax.Array) -> Model:
        """Returns a copy whose probabilities are `softmax(features @ kernel)`.

        Args:
          kernel: The new kernel, of shape (features, classes). The bias becomes zero.
        """
        if self.network.has_custom_head:
            raise InputError(
                f"The head of {self.metadata.name} normalises its kernel or has its own "
                "dot_general, so its kernel cannot be replaced: use a plain dense head, or another "
                "method."
            )
        if self.network.has_single_logit:
            kernel = kernel[:, 1:] - kernel[:, :1]
        params = jax.tree.map(jnp.zeros_like, self._get_stored_head_params())
        zeros = params[self.network.head_kernel_name]
        columns = np.array(self.network.class_indices or range(zeros.shape[-1]))
        params[self.network.head_kernel_name] = zeros.at[..., columns].set(
            kernel.astype(zeros.dtype)
        )
        paths = {(*self._get_head_path(), name): array for name, array in params.items()}
        return self.with_params(traverse_util.unflatten_dict(paths))

    def _get_head_path(self) -> list[str]:
        return [name for name in (self.network.head or "").split("/") if name]

    def _get_stored_head_params(self) -> Params:
        network = self.network
        logit_count = 1 if network.has_single_logit else network.num_classes
        if network.head is not None and dict(network.layers)[network.head] == "Dense":
            params = self.params
            for name in self._get_head_path():
                params = params.get(name, {})
            kernel = params.get(network.head_kernel_name)
            if kernel is not None and (network.class_indices or kernel.shape[-1] == logit_count):
                return params
        raise InputError(
            f"{self.metadata.name} has no nn.Dense head with one output per class: name it with "
            "head=, or choose a method that needs none."
        )

    def with_classes(self, indices: Iterable[int]) -> Model:
        """Returns a classifier that outputs only some of the classes, with their names.

        The other logits are dropped inside the model, so every softmax, loss and threshold of a
        method sees only these classes.

        Args:
          indices: Two or more distinct class indices, each in [0, `network.num_classes`). Output i
            of the result is output `indices[i]` of this model.
        """
        network, selected = self.network, np.array(list(indices))
        class_count = network.num_classes or 0
        is_valid = selected.dtype.kind in "iu" and selected.ndim == 1
        if not is_valid or not 2 <= len(selected) == len(set(selected) & set(range(class_count))):
            raise InputError(
                f"{self.metadata.name} has {class_count} classes: with_classes takes two or more "
                f"distinct integers in [0, {class_count})."
            )
        if selected.tolist() == list(range(class_count)):
            return self
        if network.has_single_logit:
            raise InputError(
                f"{self.metadata.name} has one logit, so its classes cannot be reordered."
            )

        def select_items(items: Sequence[Any] | None) -> tuple[Any, ...] | None:
            return tuple(items[index] for index in selected.tolist()) if items else None

        class_indices = select_items(network.class_indices or range(class_count))
        names, classes = select_items(self.metadata.names), select_items(self.metadata.classes)
        return self.replace(
            network=dataclasses.replace(
                network, class_indices=class_indices, num_classes=len(selected)
            ),
            metadata=dataclasses.replace(self.metadata, names=names, classes=classes),
        )

    def find_block_paths(self) -> tuple[str, ...]:
        """Returns the paths of the residual or transformer blocks, in call order.

        They are the innermost numbered modules that have a norm layer and two or more kernels.
        """
        params = traverse_util.flatten_dict(self.params, sep="/")
        kernels = [path for path, value in params.items() if value.ndim > 1]
        norms = [path for path, type_name in self.network.layers if type_name.endswith("Norm")]
        numbered = [
            path[: match.end()] for path in norms for match in re.finditer(r"\d(?=/)", path)
        ]
        blocks = [
            path
            for path in dict.fromkeys(numbered)
            if sum(kernel.startswith(f"{path}/") for kernel in kernels) > 1
        ]
        return tuple(p for p in blocks if not any(other.startswith(f"{p}/") for other in blocks))

    def with_batch_stats(self, batch_stats: Params) -> Model:
        """Returns a copy with these BatchNorm statistics. An empty tree replaces nothing."""
        collection = {"batch_stats": batch_stats} if batch_stats else {}
        return self.replace(variables=self.variables | collection)

    def with_stream(self, stream: Params | None) -> Model:
        """Returns a copy with these stream statistics. `None` replaces nothing."""
        return self.replace(variables=self.variables | ({STREAM: stream} if stream else {}))

    def update_stream_statistics(
        self, pixels: jax.Array, mask: jax.Array | None = None, devices: Devices | None = None
    ) -> Model:
        """Returns a copy whose stream statistics include one more batch.

        Args:
          pixels: An NHWC batch of floats in [0, 1].
          mask: One boolean per image, false to exclude it. `None` includes every image.
          devices: The devices that share the batch. `None` means a single device.
        """
        normalization = Normalization("stored", mask, devices or Devices(), updates_stream=True)
        return self.with_stream(self.apply(pixels, normalization).stream)

    def with_params(self, params: Mapping[str, Any]) -> Model:
        """Returns a copy with some parameters replaced.

        Args:
          params: Any subtree of `Model.params`, with new values of the same shapes.
        """
        merged = traverse_util.flatten_dict(self.params) | traverse_util.flatten_dict(params)
        collection = {"params": traverse_util.unflatten_dict(merged)}
        return self.replace(variables=self.variables | collection)

    def with_dtype(self, dtype: str) -> Model:
        """Returns a copy whose layers compute in `dtype`.

        The weights, the statistics and the head stay in float32, and so do losses and updates.

        Args:
          dtype: Either "bfloat16", or "float32" for the module's own dtypes.
        """
        check_choice("dtype", dtype, DTYPES)
        layer_dtype = None if dtype == "float32" else dtype
        return self.replace(network=dataclasses.replace(self.network, dtype=layer_dtype))

    def normalize_pixels(self, pixels: jax.Array) -> jax.Array:
        """Returns `(pixels - mean) / std`, the input of the network."""
        centered = pixels if self.mean is None else pixels - self.mean
        return centered if self.std is None else centered / self.std

    def apply(
        self,
        pixels: jax.Array,
        normalization: Normalization | None = None,
        taps: tuple[str, ...] = (),
        edits: Edits | None = None,
    ) -> ForwardResult:
        """Runs the network with dropout disabled, without `jit` or input validation.

        Args:
          pixels: An NHWC batch of floats in [0, 1].
          normalization: Selects the statistics of BatchNorm. `None` selects the stored ones.
          taps: The paths of the inner modules whose outputs to return, such as "layer1/block0".
          edits: Maps the path of an inner module to a function that replaces its output. Taps and
            edits have their channels on the last axis, and a tap is taken after the edit.

        Returns:
          The output, the requested activations and the statistics that were used.
        """
        network, name, edits = self.network, self.metadata.name, edits or {}
        options = PassOptions(normalization or Normalization(), (*taps, *edits), edits)
        try:
            inputs = self.normalize_pixels(pixels).astype(network.dtype or pixels.dtype)
            result = network.run_pass(self.variables, inputs, options)
        except (TypeError, flax.errors.ScopeParamShapeError) as error:
            raise InputError(
                f"{name} cannot take images of shape {pixels.shape[1:]}: give it the "
                f"size and channels it was trained on ({summarize_error(error)})."
            ) from error

        output = result.output
        if network.has_single_logit and output.shape == (len(pixels), 1):
            output = jnp.concatenate([jnp.zeros_like(output), output], 1)
        if network.class_indices:
            output = output[:, np.array(network.class_indices)]
        if network.kind in ("enhancer", "flow"):
            output = self._to_pixel_range(pixels, inputs, output)
        elif output.shape != (len(pixels), network.num_classes):
            raise InputError(
                f"{name} returned shape {output.shape} for {len(pixels)} images of shape "
                f"{pixels.shape[1:]}: a classifier must return one row of logits per image."
            )
        if missing := [path for path in options.taps if path not in result.taps]:
            raise InputError(f"{name} has no inner module {missing[0]!r}: give its path.")
        return result._replace(output=output, taps={tap: result.taps[tap] for tap in taps})

    def _to_pixel_range(self, pixels: jax.Array, inputs: jax.Array, output: jax.Array) -> jax.Array:
        if output.shape != inputs.shape:
            raise InputError(
                f"The enhancer turns shape {inputs.shape[1:]} into {output.shape[1:]}: "
                "use one that keeps the shape of these images."
            )
        if self.mean is None and self.std is None and self.network.dtype is None:
            return output
        # Adding the residual, rather than inverting the normalisation, keeps an identity exact.
        residual = output.astype(pixels.dtype) - inputs
        return pixels + residual * (1 if self.std is None else self.std)


def hash_arrays(arrays: Iterable[Any]) -> str:
    """Returns the hexadecimal SHA-256 of the arrays' concatenated bytes."""
    sha256 = hashlib.sha256()
    for array in arrays:
        sha256.update(np.asarray(array).tobytes())
    return sha256.hexdigest()


@jax.jit
def _compute_output(model: Model, images: jax.Array) -> jax.Array:
    return model.apply(to_pixels(images)).output
