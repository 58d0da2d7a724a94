import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tecajax.kernels.traced_optimizer import TracedOptimizer
from tests import toy

PARAMS = {"a": jnp.array([1.0, -2.0, 3.0]), "b": jnp.arange(4.0).reshape(2, 2)}


def build_table_schedule(values):
    table = np.array(values, np.float32)
    return jax.jit(lambda count: jnp.asarray(table)[count])


OPTIMIZERS = {
    "sgd": optax.sgd(0.1),
    "adamw": optax.adamw(0.1, weight_decay=0.3),
    "schedule": optax.chain(
        optax.clip_by_global_norm(1), optax.sgd(optax.linear_schedule(1, 0, 4))
    ),
    "injected": optax.inject_hyperparams(optax.sgd)(0.1, momentum=0.5),
    "partition": optax.partition({0: optax.sgd(0.1), 1: optax.lion(0.2)}, {"a": 0, "b": 1}),
    "accumulating": optax.MultiSteps(optax.sgd(0.1), 2).gradient_transformation(),
    "needs the loss": optax.polyak_sgd(),
    "table": optax.sgd(build_table_schedule([0.1, 0.2, 0.3])),
    "another table": optax.sgd(build_table_schedule([0.3, 0.2, 0.1])),
}


def run_three_steps(optimizer):
    params, state = PARAMS, optimizer.init(PARAMS)
    for _ in range(3):
        gradients = jax.tree.map(jnp.sin, params)
        updates, state = optimizer.update(gradients, state, params, value=jnp.float32(0.5))
        params = optax.apply_updates(params, updates)
    return params


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_traced_optimizer_matches_the_original(name):
    traced = jax.jit(run_three_steps)(TracedOptimizer.from_optimizer(OPTIMIZERS[name], PARAMS))
    expected = jax.jit(lambda: run_three_steps(optax.with_extra_args_support(OPTIMIZERS[name])))()
    toy.assert_close(traced, expected, 1e-5)


def test_structure_depends_on_operations_and_not_on_constants():
    def get_structure(optimizer):
        return jax.tree.structure(TracedOptimizer.from_optimizer(optimizer, PARAMS))

    assert get_structure(optax.sgd(0.1, 0.9)) == get_structure(optax.sgd(0.2, 0.5))
    assert get_structure(optax.sgd(0.1, 0.9)) != get_structure(optax.sgd(0.1, 0.9, nesterov=True))


def test_literals_and_constants_of_nested_jit_calls_become_leaves():
    """Fails if JAX changes how a jaxpr stores constants, or stops inlining under `disable_jit`."""
    table = np.float32([0.125, 0.25, 0.75])
    optimizer = optax.sgd(build_table_schedule(table), momentum=0.375)
    leaves = jax.tree.leaves(TracedOptimizer.from_optimizer(optimizer, PARAMS))
    for constant in (table, 0.375):
        assert any(np.array_equal(leaf, constant) for leaf in leaves)
