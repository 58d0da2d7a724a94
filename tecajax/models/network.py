"""`Network`: the static structure of a model, and the layer overrides of its forward pass."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util

from tecajax.kernels.convolution import conv_general_dilated
from tecajax.kernels.linen_interception import LayerCall, OpaqueModule, intercept_layers
from tecajax.models.normalization import NORM_LAYERS, STREAM, Normalization, StreamMean

ModelKind = Literal["classifier", "enhancer", "flow", "rotation head", "contrastive head"]
Params = dict[str, Any]
Edits = Mapping[str, Callable[[jax.Array], jax.Array]]

ACTIVATIONS = "tecajax"  # The Flax collection that receives the head's input and the taps.
_LAYERS_WITH_DTYPE = (nn.Conv, nn.ConvTranspose, nn.Dense, nn.DenseGeneral, *NORM_LAYERS)


class ForwardResult(NamedTuple):
    """The result of one forward pass through a model.

    Attributes:
      output: A classifier's logits, or an enhancer's pixels.
      features: The input of the head, or `None` if the model has no head.
      taps: The outputs of the requested inner modules, by path.
      batch_stats: The statistics that BatchNorm used or, in "training" mode, the updated ones.
      stream: The stream statistics that the pass used.
    """

    output: jax.Array
    features: jax.Array | None
    taps: dict[str, jax.Array]
    batch_stats: Params
    stream: Params


class PassOptions(NamedTuple):
    """The arguments of one forward pass, which `Model.apply` documents."""

    normalization: Normalization
    taps: tuple[str, ...]
    edits: Edits


class InterpretedModule(OpaqueModule):
    """A module without Linen layers, which applies the options of a pass itself."""

    def run_pass(
        self, network: Network, variables: Params, inputs: jax.Array, options: PassOptions
    ) -> ForwardResult:
        raise NotImplementedError

    def list_call_events(self) -> list[tuple[str, str]]:
        """Returns ("start", path) and ("end", path) for each call of an inner module, in order."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, eq=False)
class Network:
    """The structure of a model, which is static under `jit`.

    Attributes:
      module: The Linen module.
      kind: What the module computes.
      apply_kwargs: The keyword arguments of `module.apply`, as sorted pairs.
      layers: The path and the type name ("BatchNorm", "Dense", ...) of each layer with parameters.
      head: The path of the classifier's last layer, if it has one.
      num_classes: The number of logits per image, or `None` for an enhancer or a flow.
      dtype: The dtype of the layers' products and outputs, or `None` for the module's own.
      has_single_logit: Whether the module returns one logit z. The model then returns [0, z],
        whose softmax is [1 − sigmoid(z), sigmoid(z)], and `num_classes` is 2.
      has_custom_head: Whether the head normalises its kernel or has its own `dot_general`.
      tuned_convolutions: Whether `nn.Conv` layers run `kernels.convolution`'s implementation.
      class_indices: The module's outputs that the model returns, or `None` for all.
      head_kernel_name: The name of the head's kernel among its parameters.
    """

    module: nn.Module
    kind: ModelKind
    apply_kwargs: tuple[tuple[str, Any], ...] = ()
    layers: tuple[tuple[str, str], ...] = ()
    head: str | None = None
    num_classes: int | None = None
    dtype: str | None = None
    has_single_logit: bool = False
    has_custom_head: bool = False
    tuned_convolutions: bool = True
    class_indices: tuple[int, ...] | None = None
    head_kernel_name: str = "kernel"

    def __eq__(self, other: object) -> bool:
        try:
            return isinstance(other, Network) and vars(self) == vars(other)
        except ValueError:  # Modules with array fields are not comparable, and compile separately.
            return False

    def __hash__(self) -> int:
        return hash(self.layers)

    @property
    def batch_norms(self) -> tuple[str, ...]:
        """The paths of the BatchNorm layers, in call order."""
        return tuple(path for path, type_name in self.layers if type_name == "BatchNorm")

    @property
    def has_batch_norm(self) -> bool:
        return bool(self.batch_norms)

    def run_pass(self, variables: Params, inputs: jax.Array, options: PassOptions) -> ForwardResult:
        """Runs the module on normalised `inputs`. Taps that it does not have are omitted."""
        if isinstance(self.module, InterpretedModule):
            return self.module.run_pass(self, variables, inputs, options)
        mutable = [ACTIVATIONS] + ["batch_stats"] * (options.normalization.statistics != "stored")
        mutable += [STREAM] * options.normalization.updates_stream
        with intercept_layers(self.module, functools.partial(self._override_layer, options)):
            output, mutated = self.module.apply(
                variables, inputs, mutable=mutable, **dict(self.apply_kwargs)
            )
        activations = traverse_util.flatten_dict(mutated.get(ACTIVATIONS, {}), sep="/")
        head_input = activations.get(f"{self.head}/input".lstrip("/"))
        taps = {tap: activations.get(f"{tap}/output") for tap in options.taps}
        updated = variables | dict(mutated)
        return ForwardResult(
            output=output,
            features=head_input and head_input[-1],
            taps={tap: outputs[-1] for tap, outputs in taps.items() if outputs},
            batch_stats=updated.get("batch_stats", {}),
            stream=updated.get(STREAM, {}),
        )

    def _override_layer(self, options: PassOptions, call: LayerCall) -> Any:
        """Runs one layer with this network's dtype and convolution, and with dropout disabled.

        Stores the head's input, and the output of each tap, in `ACTIVATIONS`.
        """
        layer, is_head, normalization = call.layer, call.path == self.head, options.normalization
        if is_head:
            layer.sow(ACTIVATIONS, "input", call.inputs)
        is_default_conv = isinstance(layer, nn.Conv) and layer.conv_general_dilated is None
        if is_default_conv and self.tuned_convolutions:
            call.set_field("conv_general_dilated", conv_general_dilated)
        if self.dtype and isinstance(layer, _LAYERS_WITH_DTYPE):
            call.set_field("dtype", jnp.float32 if is_head else jnp.dtype(self.dtype))
        if call.is_defined_by(nn.BatchNorm):
            output = normalization.apply_batch_norm(layer, *call.args, **call.kwargs)
        elif normalization.updates_stream and call.is_defined_by(StreamMean):
            output = normalization.update_stream_mean(layer, *call.args, **call.kwargs)
        else:
            output = call.inputs if call.is_defined_by(nn.Dropout) else call.run_layer()
        if call.path in options.edits:
            output = options.edits[call.path](output)
        if call.path in options.taps:
            layer.sow(ACTIVATIONS, "output", output)
        return output
