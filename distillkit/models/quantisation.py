"""Turning an ONNX graph into int8, all but the layers that would change its embeddings too much."""

from collections.abc import Collection, Iterable, Sequence
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_dynamic, quantize_static

from distillkit.models.onnx_export import quiet
from distillkit.models.onnx_model import INPUT, open_session, run_each

STATIC_OPERATORS = ["Conv", "MatMul", "Add", "Relu", "Clip", "MaxPool"]
MAX_ERROR = 0.009  # 1 - cosine; a little under 0.01, so that other images reach 0.99 too
GROUPS, IMAGES_FOR_A_GROUP = 12, 8


class _Calibration(CalibrationDataReader):
    def __init__(self, images: Iterable[np.ndarray]) -> None:
        self._batches = ({INPUT: image[None]} for image in images)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._batches, None)


def _weights(graph: onnx.ModelProto, operators: Collection[str] = ("Conv", "MatMul")) -> dict[str, int]:
    """The number of weights of each such layer, in the graph's order."""
    sizes = {tensor.name: prod(tensor.dims) for tensor in graph.graph.initializer}
    layers = (node for node in graph.graph.node if node.op_type in operators and node.input[1] in sizes)
    return {node.name: sizes[node.input[1]] for node in layers}


def _quantisable(graph: onnx.ModelProto) -> dict[str, int]:
    return _weights(graph, ["MatMul"]) if is_dynamic(graph) else _weights(graph)


def is_dynamic(graph: onnx.ModelProto) -> bool:
    """Transformers and ConvNeXts have outliers that no fixed range holds, so each image gets ranges of its own.

    Such a graph must be given one image at a time, or an embedding would depend on the rest of its batch.
    """
    return sum(_weights(graph, ["MatMul"]).values()) > sum(_weights(graph, ["Conv"]).values())


def to_int8(
    graph: onnx.ModelProto, images: Iterable[np.ndarray], reduce_range: bool, in_float: Sequence[str] = ()
) -> bytes:
    """Quantises the backbone, except for the nodes `in_float`. Normalisation, pooling and the projection stay fp32."""
    with TemporaryDirectory() as folder, quiet():
        source, target = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(graph, source)
        options = {"per_channel": True, "reduce_range": reduce_range, "nodes_to_exclude": list(in_float)}
        if is_dynamic(graph):
            quantize_dynamic(source, target, op_types_to_quantize=["MatMul"], **options)
        else:
            options |= {"op_types_to_quantize": STATIC_OPERATORS, "activation_type": QuantType.QUInt8}
            quantize_static(source, target, _Calibration(images), **options)
        return target.read_bytes()


def to_faithful_int8(graph: onnx.ModelProto, images: np.ndarray) -> tuple[bytes, float]:
    """The graph, and the share of its layers' weights that are int8. `images` calibrate it and judge it.

    Groups of layers are quantised alone to find what each costs. Their errors about add up, and the worst stay fp32.
    """
    checked, calibration = images[: len(images) // 3], images[len(images) // 3 :]
    exact = _directions(graph.SerializeToString(), checked)

    def attempt(in_float: Sequence[list[str]], most: int | None = None) -> tuple[bytes, float]:
        # The file may run on a processor without VNNI, where full-range weights overflow.
        model = to_int8(graph, calibration[: most and 2 * most], True, [name for group in in_float for name in group])
        return model, 1 - float((_directions(model, checked[:most]) * exact[:most]).sum(1).mean())

    layers, groups, in_float = _quantisable(graph), _groups(graph), list[list[str]]()
    model, error = attempt([])
    if error > MAX_ERROR:
        alone = [attempt([other for other in groups if other is not group], IMAGES_FOR_A_GROUP)[1] for group in groups]
        ranked = sorted(zip(alone, groups))
        while error > MAX_ERROR and ranked:
            wanted = sum(cost for cost, _ in ranked) * MAX_ERROR / error
            in_float.append(ranked.pop()[1])
            while ranked and sum(cost for cost, _ in ranked) > wanted:
                in_float.append(ranked.pop()[1])
            model, error = attempt(in_float) if ranked else (graph.SerializeToString(), 0)
    quantised = (name for group in groups if group not in in_float for name in group)
    return model, sum(layers.get(name, 0) for name in quantised) / max(1, sum(_weights(graph).values()))


def _groups(graph: onnx.ModelProto) -> list[list[str]]:
    """The nodes in runs with equally many layers. Conversions between fp32 and int8 then stay few."""
    layers, seen = _quantisable(graph), 0
    groups: dict[int, list[str]] = {}
    for node in graph.graph.node:
        seen += node.name in layers
        groups.setdefault(max(0, seen - 1) * GROUPS // max(1, len(layers)), []).append(node.name)
    return list(groups.values())


def _directions(model: bytes, images: np.ndarray) -> np.ndarray:
    rows = run_each(open_session(model), images)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-12)
