"""What ONNX itself says of one node: its attributes, its types, its value and its definition."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .onnx_files import array_of, first_line

Node: TypeAlias = onnx.NodeProto
Graph: TypeAlias = onnx.GraphProto
Type: TypeAlias = onnx.TypeProto
# The version of each domain. ONNX's own is "".
Opsets = Mapping[str, int]

# ONNX's evaluator is quick and right for these. For others, such as Resize, it loops in Python.
_EVALUATED = frozenset(
    """Abs Add And Cast CastLike Ceil Clip Concat ConstantOfShape Cos CumSum Div Equal Exp Expand
    Flatten Floor Gather Greater GreaterOrEqual Identity IsInf IsNaN Less LessOrEqual Log Max Min
    Mod Mul Neg NonZero Not Or Pow Range Reciprocal ReduceMax ReduceMin ReduceProd ReduceSum
    Reshape Round ScatterND Sign Sin Slice Split Sqrt Squeeze Sub Tile Transpose Trilu Unsqueeze
    Where Xor""".split()  # noqa: SIM905
)
_FIRST_OPSET_WITH_BROADCASTING = 7
# Exporters write bfloat16 where an older opset has none, and a vector of one for a scalar.
# torch gives STFT a signal of rank 2, and inference cannot read the int32 axes that Pad allows.
_TOLERATED = re.compile(
    r"unsupported type|should be scalars|ParseData type|\(signal\) must have|been deprecated"
)
# Up to this many elements, a constant may grow as it is folded, and inference sees its values.
_SMALL = 1 << 12


def domain_of(entry: Any) -> str:
    return "" if entry.domain == "ai.onnx" else str(entry.domain)


def opsets_of(owner: Any) -> dict[str, int]:
    return {domain_of(each): each.version for each in owner.opset_import}


@cache
def _schema(name: str, version: int, domain: str) -> Any:
    try:
        return onnx.defs.get_schema(name, version, domain)
    except onnx.defs.SchemaError:
        return None


def schema_of(node: Node, opsets: Opsets) -> Any:
    """None for an operator that ONNX does not define."""
    return _schema(node.op_type, opsets.get(domain_of(node), 1), domain_of(node))


def attribute_value(attribute: Any) -> Any:
    value = helper.get_attribute_value(attribute)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def dense(tensor: Any) -> np.ndarray:
    """The values of a TensorProto or a SparseTensorProto."""
    if isinstance(tensor, onnx.TensorProto):
        return array_of(tensor)
    values, places = array_of(tensor.values), array_of(tensor.indices)
    array = np.zeros(tuple(tensor.dims), values.dtype)
    array.flat[places if places.ndim == 1 else np.ravel_multi_index(places.T, array.shape)] = values
    return array


def weights_of(graph: Graph) -> dict[str, Any]:
    """Its initializers by name, dense or sparse."""
    sparse = {each.values.name: each for each in graph.sparse_initializer}
    return {each.name: each for each in graph.initializer} | sparse


def constant_of(node: Node) -> np.ndarray:
    (attribute,) = node.attribute
    value = helper.get_attribute_value(attribute)
    if attribute.name in ("value", "sparse_value"):
        return dense(value)
    kind = attribute.name.removeprefix("value_").removesuffix("s")
    return np.array(value, {"float": "float32", "int": "int64"}.get(kind, "object"))


def names_read(node: Node) -> Iterator[str]:
    """Its inputs, and all that its subgraphs read."""
    yield from filter(None, node.input)
    for graph in (each.g for each in node.attribute if each.HasField("g")):
        yield from (value.name for value in graph.output)
        for inner in graph.node:
            yield from names_read(inner)


def needed(nodes: Sequence[Node], outputs: Iterable[str]) -> tuple[list[Node], set[str]]:
    """The nodes that the outputs depend on, and the names that are read."""
    kept, names = [], set(outputs)
    for node in reversed(nodes):
        if names.intersection(node.output):
            kept.append(node)
            names.update(names_read(node))
    return kept[::-1], names


def tensor_type(dtype: Any, shape: Iterable[Any]) -> Type:
    """Any size but a number is left open."""
    sizes = [size if isinstance(size, int) else None for size in shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), sizes)


def shape_in(kind: Type | None) -> list[int | None] | None:
    if kind is None or not kind.tensor_type.HasField("shape"):
        return None
    dims = kind.tensor_type.shape.dim
    return [dim.dim_value if dim.HasField("dim_value") else None for dim in dims]


def inferred(
    node: Node, opsets: Opsets, types: Mapping[str, Type], known: Mapping[str, np.ndarray]
) -> dict[str, Type]:
    """The types of those outputs that ONNX can tell. A node that cannot be right is refused."""
    schema = schema_of(node, opsets)
    if schema is None or not all(name in types for name in names_read(node)):
        return {}
    small = {name: numpy_helper.from_array(a) for name, a in known.items() if a.size <= _SMALL}
    if node.op_type in ("Resize", "Upsample"):
        # Inference scales a length in float64. Runtimes use float32, where 0.7 of 10 is 7.
        small = {n: a for n, a in small.items() if a.data_type != a.FLOAT or 0 in a.dims}
    imports = [helper.make_opsetid(*each) for each in opsets.items()]
    if node.op_type == "STFT" and not any(each.name == "onesided" for each in node.attribute):
        # Before onnx 1.24, inference has the wrong default.
        node = helper.make_node("STFT", node.input, node.output, onesided=1)
    try:
        return onnx.shape_inference.infer_node_outputs(schema, node, types, small, None, imports)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        if _TOLERATED.search(str(error)):
            return {}
        cause = re.sub(r"\[\w+Error\] ", "", first_line(error))
        shapes = ", ".join(str(shape_in(types[n])).replace("None", "?") for n in node.input if n)
        raise ValueError(f"it is not valid ONNX for inputs of {shapes}: {cause}") from None


def is_evaluated(node: Node, opsets: Opsets) -> bool:
    is_recent = opsets.get("", 1) >= _FIRST_OPSET_WITH_BROADCASTING
    return is_recent and not domain_of(node) and node.op_type in _EVALUATED


def evaluated(node: Node, opsets: Opsets, known: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    from onnx.reference import ReferenceEvaluator

    # The evaluator takes a lone node to be of the newest opset, but not a graph.
    graph = Graph(output=map(helper.make_empty_tensor_value_info, node.output))
    graph.node.add(
        op_type=node.op_type, input=node.input, output=node.output, attribute=node.attribute
    )
    try:
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(graph, opsets=dict(opsets)).run(None, dict(known))
    except IndexError as error:
        raise ValueError(first_line(error).replace("bounds", "range")) from None
    return [np.asarray(each) for each in results]


def folded(
    node: Node, opsets: Opsets, known: Mapping[str, np.ndarray], types: Mapping[str, Type]
) -> list[np.ndarray] | None:
    """Its outputs, whose `types` are given, if all its inputs are known and they do not grow."""
    if not is_evaluated(node, opsets) or not all(name in known for name in names_read(node)):
        return None
    kinds = [types.get(name) for name in node.output]
    most = max(_SMALL, sum(each.size for each in known.values()))
    for shape in map(shape_in, kinds):
        if shape is None or math.prod(size or 1 for size in shape) > most:
            return None
    dtypes = (helper.tensor_dtype_to_np_dtype(k.tensor_type.elem_type) for k in kinds if k)
    pairs = zip(evaluated(node, opsets, known), dtypes, strict=True)
    return [array.astype(dtype, copy=False) for array, dtype in pairs]


def has_definition(schema: Any) -> bool:
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


def definition(schema: Any, node: Node, opsets: Opsets, types: Sequence[Type | None]) -> Any:
    """The function of simpler operators by which ONNX defines the node."""

    def version(versions: Collection[int]) -> int:
        return max((each for each in versions if each <= opsets[""]), default=min(versions))

    if schema.has_function:
        text = schema.get_function_with_opset_version(version(schema.function_opset_versions))
    else:
        text = schema.get_context_dependent_function_with_opset_version(
            version(schema.context_dependent_function_opset_versions),
            node.SerializeToString(),
            [(each or Type()).SerializeToString() for each in types],
        )
    function = onnx.FunctionProto.FromString(text)
    if not function.node:
        raise ValueError("ONNX does not define it for these inputs and attributes")
    defaults = (each.default_value for each in schema.attributes.values())
    function.attribute_proto.extend(each for each in defaults if each.name)
    return function


def body_of(function: Any, call: Node) -> list[Node]:
    """The function's nodes, with the call's attributes in place of references to them."""
    given = {each.name: each for each in (*function.attribute_proto, *call.attribute)}

    def resolve(nodes: Iterable[Node]) -> None:
        for node in nodes:
            for attribute in [*node.attribute]:
                name, reference = attribute.name, attribute.ref_attr_name
                if reference in given:
                    attribute.CopyFrom(given[reference])
                    attribute.name = name
                elif reference:
                    node.attribute.remove(attribute)
                elif attribute.HasField("g"):
                    resolve(attribute.g.node)

    copy = Graph(node=function.node)
    resolve(copy.node)
    return list(copy.node)
