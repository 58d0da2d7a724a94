"""Completes the arrays of saved states and progress files of format version 1."""

from collections.abc import Collection, Iterable

from tecajax.core.adaptation import State
from tecajax.storage import formats


def find_added_names(like: State, names: Iterable[str], stored_names: Collection[str]) -> list[str]:
    """Returns those `names` of the arrays of `like` that version 1 did not store.

    They start from their initial values. They are the default method's history, and under SAR and
    DeYO the parameters and optimiser state of the last stage of a ResNet with under four stages.
    """
    method_key, markers = formats.get_class_key(type(like.method)), []
    if method_key in formats.METHODS_WITHOUT_HISTORY:
        markers = [formats.HISTORY_PREFIX]
    elif method_key in formats.METHODS_WITHOUT_LAST_STAGE:
        top_modules = getattr(like.frozen.classifier.network.module, "top_modules", ())
        stages = {"layer1", "layer2", "layer3"}.intersection(top_modules)
        markers = [f"['classifier']['{stage}']" for stage in stages]
    markers = [marker for marker in markers if not any(marker in name for name in stored_names)]
    return [name for name in names if any(marker in name for marker in markers)]


def migrate_state(state: State, stored_names: Collection[str]) -> State:
    """Derives the default method's history from the rest of `state`, if it was not stored."""
    if any(name.startswith(formats.HISTORY_PREFIX) for name in stored_names):
        return state
    pipeline = state.frozen
    if pipeline.enhancer is not None:
        pipeline = pipeline.replace(enhancer=pipeline.enhancer.with_stream(state.stream))
    memory = state.method.migrate_memory(state.memory, state.params, pipeline, state.step)
    return state.replace(memory=memory)
