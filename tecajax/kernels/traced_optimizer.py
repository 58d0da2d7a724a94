"""Converts an optax optimiser, which is a pair of closures, to a pytree.

As a static field, each new `optax.sgd(0.1)` would force a compilation, and one made from a traced
learning rate would leak a tracer out of `vmap`. After tracing, its constants are leaves, and two
optimisers with the same operations have the same structure.

Workaround: this module depends on JAX's jaxpr representation, which
tests/kernels/test_traced_optimizer.py checks. Scalars are `Literal` operands of the equations and
arrays are `constvars`; `Jaxpr.replace` and `JaxprEqn.replace` rewrite them; `disable_jit` inlines
nested `jit` calls; and `str(jaxpr)` identifies the operations.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax.extend import core


@dataclasses.dataclass(frozen=True)
class _Program:
    text: str
    output_structure: Any
    jaxpr: core.Jaxpr = dataclasses.field(compare=False)


class _TracedFunction(struct.PyTreeNode):
    constants: list[jax.Array]
    program: _Program = struct.field(pytree_node=False)

    def __call__(self, *args: Any) -> Any:
        evaluate_jaxpr = core.jaxpr_as_fun(core.ClosedJaxpr(self.program.jaxpr, self.constants))
        return self.program.output_structure.unflatten(evaluate_jaxpr(*jax.tree.leaves(args)))


def _trace_function(function: Callable[..., Any], *example_args: Any) -> _TracedFunction:
    with jax.disable_jit():  # Inlines inner `jit`s, whose constants would stay hidden.
        closed, output = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*example_args)
    variables, constants = list(closed.jaxpr.constvars), list(closed.consts)
    hoisted: dict[Any, core.Var] = {}

    def hoist_literal(atom: Any) -> Any:
        if not isinstance(atom, core.Literal):
            return atom
        aval: Any = atom.aval
        value = np.asarray(atom.val, aval.dtype)
        key = (aval, value.tobytes())
        if key not in hoisted:
            hoisted[key] = core.Var(aval)
            variables.append(hoisted[key])
            constants.append(value)
        return hoisted[key]

    equations = [e.replace(invars=list(map(hoist_literal, e.invars))) for e in closed.jaxpr.eqns]
    outputs = [hoist_literal(atom) for atom in closed.jaxpr.outvars]
    jaxpr = closed.jaxpr.replace(constvars=variables, eqns=equations, outvars=outputs)
    program = _Program(str(jaxpr), jax.tree.structure(output), jaxpr)
    return _TracedFunction([jnp.asarray(constant) for constant in constants], program)


class TracedOptimizer(struct.PyTreeNode):
    """An optimiser for one parameter tree. It receives the loss as optax's `value`."""

    init: _TracedFunction
    _update: _TracedFunction

    @classmethod
    def from_optimizer(cls, optimizer: optax.GradientTransformation, params: Any) -> Self:
        optimizer = optax.with_extra_args_support(optimizer)

        def update(updates: Any, state: Any, params: Any, value: jax.Array) -> Any:
            return optimizer.update(updates, state, params, value=value)

        state = jax.eval_shape(optimizer.init, params)
        traced_init = _trace_function(optimizer.init, params)
        return cls(traced_init, _trace_function(update, params, state, params, np.float32(0)))

    def update(self, updates: Any, state: Any, params: Any, *, value: Any, **unused: Any) -> Any:
        return self._update(updates, state, params, value)
