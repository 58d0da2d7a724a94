"""Rewrites of an exported graph that let it run as a pure function, at any batch size."""

from tecajax.models.pytorch.graph import Graph, Node, make_reference
from tecajax.models.pytorch.operators.registry import find_operator

_RESHAPING_OPERATORS = ("view", "reshape", "_unsafe_view", "expand", "new_zeros", "new_ones")
_BATCH_SIZE = "/batch_size"


def find_shared_mutation(graph: Graph) -> Node | None:
    """Returns an in-place call that changes a variable, or a value that is read afterwards."""
    owners: dict[str, str] = {}  # The value that owns the memory of each view.
    last_mutations: dict[str, tuple[int, Node]] = {}
    definition_indices: dict[str, int] = {}
    variable_names = {variable.name for variable in graph.variables}
    output = Node("aten.alias.default", [make_reference(graph.output)], {}, [], [])
    for index, node in enumerate([*graph.nodes, output]):
        for name in node.list_inputs() if node.operator_name != "sym_size" else ():
            mutation_index, mutation = last_mutations.get(owners.get(name, name), (-1, None))
            if mutation_index > definition_indices.get(name, -1):
                return mutation
        operator, first = find_operator(node), node.get_input(0)
        definition_indices |= dict.fromkeys(node.outputs, index)
        if first and (node.is_in_place or (operator and operator.is_view)):
            owner = owners.get(first, first)
            owners |= dict.fromkeys(node.outputs, owner)
            if node.is_in_place and node.operator_name not in ("detach", "dropout"):
                if owner in variable_names:
                    return node
                last_mutations[owner] = index, node
    return None


def remove_unused_nodes(graph: Graph) -> Graph:
    """Keeps the nodes that the output depends on, which excludes assertions."""
    required, nodes = {graph.output}, []
    for node in reversed(graph.nodes):
        if required.intersection(node.outputs):
            required.update(node.list_inputs())
            nodes.append(node)
    return graph._replace(nodes=nodes[::-1])


def generalize_batch_size(graph: Graph, batch_size: int) -> Graph:
    """Scales the first size of each reshape with the batch, in a graph fixed to `batch_size`.

    This assumes that the batch is the outermost axis, so the caller must check the result.
    """
    dependents = graph.find_image_dependents()
    nodes = [Node("aten.sym_size.int", [make_reference(graph.input), 0], {}, [_BATCH_SIZE], [])]
    for node in graph.nodes:
        sizes = node.args[1] if node.operator_name in _RESHAPING_OPERATORS else None
        if sizes and isinstance(sizes[0], int) and sizes[0] > 0 and sizes[0] % batch_size == 0:
            is_class_token = node.operator_name == "expand" and sizes[0] == batch_size
            if is_class_token or node.get_input(0) in dependents:
                name, factors = f"{node.outputs[0]}/size", [sizes[0] // batch_size]
                nodes.append(
                    Node(
                        "operator.mul",
                        [make_reference(_BATCH_SIZE), *factors],
                        {},
                        [name],
                        node.modules,
                    )
                )
                node = node._replace(args=[node.args[0], [make_reference(name), *sizes[1:]]])
        nodes.append(node)
    return graph._replace(nodes=nodes)
