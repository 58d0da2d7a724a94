"""Intercepts the `__call__` of Linen layers, and overrides their fields.

Workaround: this module depends on two internals of Flax Linen, which
tests/kernels/test_linen_interception.py checks.

- `Module.apply` runs bound clones of the layers, which are frozen only by `Module.__setattr__` and
  read their fields at call time. `object.__setattr__` therefore changes one pass alone.
- `InterceptorContext.orig_method` is a `functools.partial` of the method that the class defines.
"""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn


class OpaqueModule(nn.Module):
    """Base class for modules excluded from layer discovery and interception."""


class LayerCall(NamedTuple):
    """One intercepted `__call__` of a bound module.

    Attributes:
      layer: The bound module.
      method: The `__call__` that was intercepted, without decorators.
      proceed: Runs the next interceptor, or the method, on the arguments that it is given.
      args: The positional arguments of the call.
      kwargs: The keyword arguments of the call.
    """

    layer: Any
    method: Callable[..., Any]
    proceed: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def path(self) -> str:
        return "/".join(self.layer.path)

    @property
    def inputs(self) -> Any:
        """The first argument, which Flax's layers name `x` or `inputs`."""
        return self.args[0] if self.args else self.kwargs.get("x", self.kwargs.get("inputs"))

    def is_defined_by(self, *layer_types: type[nn.Module]) -> bool:
        """Returns whether the method belongs to one of `layer_types`, not to a subclass."""
        return any(self.method is inspect.unwrap(base.__call__) for base in layer_types)

    def run_layer(self) -> Any:
        return self.proceed(*self.args, **self.kwargs)

    def set_field(self, name: str, value: Any) -> None:
        """Sets a field of this pass's clone of the layer. The user's module is not modified."""
        object.__setattr__(self.layer, name, value)


def intercept_layers(
    module: nn.Module, handler: Callable[[LayerCall], Any]
) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which `handler` replaces each layer call, unless `module` is opaque."""

    def intercept_method(proceed: Any, args: Any, kwargs: Any, context: Any) -> Any:
        if context.method_name != "__call__" or context.module.scope is None:
            return proceed(*args, **kwargs)
        method = inspect.unwrap(getattr(context.orig_method, "func", context.orig_method))
        return handler(LayerCall(context.module, method, proceed, args, kwargs))

    if isinstance(module, OpaqueModule):
        return contextlib.nullcontext()
    return nn.intercept_methods(intercept_method)
