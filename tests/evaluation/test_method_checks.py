"""`check_method` accepts a correct method, and names the fault of each broken one."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import struct

import tecajax
from tecajax.evaluation.method_checks import check_method
from tecajax.losses import entropy, masked_mean
from tecajax.trainable import everything
from tests import toy

COUNTER = itertools.count()


class Faulty(tecajax.Method):
    """Minimises entropy and sums the mean logits, with the `fault` of the given name."""

    scale: float
    criterion: object = struct.field(pytree_node=False)
    fault: str | None = struct.field(pytree_node=False)

    def init_memory(self, pipeline):
        faulty_memories = {"weak_type": 0.0, "key": jax.random.key(0)}
        return faulty_memories.get(self.fault, jnp.zeros((), jnp.float32))

    def step(self, train_state, memory, batch):
        if self.fault != "local_gradient":
            return super().step(train_state, memory, batch)
        gradients, outcome = jax.grad(self.loss, has_aux=True)(train_state.params, memory, batch)
        params = optax.tree.add_scale(train_state.params, -0.1, gradients)
        return train_state._replace(params=params), outcome

    def loss(self, params, memory, batch):
        fault, outputs = self.fault, batch.forward(params)
        selected = batch.local_mask if fault == "local_mask" else batch.mask
        selected &= fault != "nothing_selected"
        losses = self.criterion(self.scale * outputs.logits)
        loss = losses.mean() if fault == "unmasked_loss" else masked_mean(losses, selected)
        loss += {"python_state": next(COUNTER), "not_finite": jnp.nan}.get(fault, 0)
        values = outputs.logits[:, 0]
        memory += values.mean() if fault == "unmasked_memory" else masked_mean(values, batch.mask)
        if fault == "local_pixels":
            memory += batch.local_pixels.sum()
        memory = {"no_memory": None, "memory_shape": memory[None]}.get(fault, memory)
        return loss, tecajax.Outcome(outputs, selected, memory)


def make_faulty(optimizer, fault: str | None = None):
    scale = 1.0 + next(COUNTER) if fault == "unseeded_field" else 1.0
    criterion = (lambda logits: entropy(logits)) if fault == "lambda" else entropy
    fault = None if fault in ("unseeded_field", "lambda") else fault
    return Faulty(scale, criterion, fault, optimizer=optimizer, trainable=everything)


@pytest.fixture(scope="module")
def classifier():
    """A linear classifier, which compiles faster than the default."""
    module = nn.Sequential([lambda x: x.mean((1, 2)), nn.Dense(4)])
    return toy.wrap_module(module, (1, 8, 8, 3), input_size=8)


def test_correct_method_passes_after_running_every_step(classifier, monkeypatch):
    restored_steps, restore = [], tecajax.restore

    def record_restore(*arguments):
        restored_steps.append(int((state := restore(*arguments)).step))
        return state

    monkeypatch.setattr("tecajax.evaluation.method_checks.restore", record_restore)
    check_method(make_faulty, classifier)
    assert restored_steps == [3]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("no_memory", r"memory check: Outcome.memory is None, but init_memory returns \(\)"),
        ("memory_shape", r"memory check: Outcome.memory is \(1,\)"),
        ("weak_type", "compilation check: .* state.memory from weakly typed float32"),
        ("lambda", "compilation check: its static field criterion differs"),
        ("not_finite", "finiteness check: info.loss"),
        ("unmasked_loss", "mask check: .* info.loss differs"),
        ("unmasked_memory", "mask check: .* state.memory differs"),
        ("local_mask", "device check: a step on 4 devices fails"),
        ("local_pixels", "device check: .* state.memory differs"),
        ("local_gradient", "device check: .* state.params differs"),
        ("key", "save and restore check: state.memory is a random key"),
        ("python_state", "save and restore check: two traces"),
        ("unseeded_field", "save and restore check: after a restore"),
        ("nothing_selected", "update check: none of 4 steps"),
    ],
)
def test_each_fault_fails_its_check(fault, message, classifier):
    with pytest.raises(tecajax.InputError, match=f"^Faulty fails the {message}"):
        check_method(make_faulty, classifier, options={"fault": fault})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"images": np.zeros((8, 8, 8, 3), np.uint8)}, "give at least 16"),
        ({"method": "tent,eta"}, "one at a time"),
        ({"method": lambda: None}, "returned None"),
    ],
)
def test_invalid_argument_is_named(arguments, message, classifier):
    with pytest.raises(tecajax.InputError, match=message):
        check_method(**{"method": make_faulty, "classifier": classifier} | arguments)
