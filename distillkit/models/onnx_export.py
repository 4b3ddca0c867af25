"""Turning an encoder into an ONNX graph, and that graph into int8."""

import base64
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import torch
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static
from torch import Tensor, nn

from distillkit.errors import DistillkitError, first_line
from distillkit.files import checksum
from distillkit.models.encoder import Encoder
from distillkit.models.onnx_model import BACKGROUND_KEY, CHECKSUM_KEY, INPUT, OUTPUT, SPEC_KEY
from distillkit.models.postprocessing import background_of
from distillkit.models.user_module import fixed_batch


class _Graph(nn.Module):
    def __init__(self, encoder: Encoder, compute: Callable[[Encoder, Tensor], Tensor]) -> None:
        super().__init__()
        self.encoder = encoder.clone().cpu().requires_grad_(False)
        self.compute = compute

    def forward(self, pixels: Tensor) -> Tensor:
        return self.compute(self.encoder, pixels)


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter and the quantiser give advice about their own internals."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def trace(encoder: Encoder, compute: Callable[[Encoder, Tensor], Tensor], example: Tensor) -> onnx.ModelProto:
    if fixed_batch(encoder.backbone):
        raise DistillkitError(
            f"{encoder.spec.backbone} was exported for a limited batch size, and ONNX needs a free one"
        )
    try:
        with _quiet():
            program = torch.onnx.export(
                _Graph(encoder, compute).eval(),
                (example,),
                input_names=[INPUT],
                output_names=[OUTPUT],
                dynamic_shapes=({0: "batch"},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = first_line(error.__cause__ or error)
        raise DistillkitError(f"torch cannot export {encoder.spec.backbone} to ONNX: {reason}") from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return program.model_proto


def to_onnx(encoder: Encoder) -> onnx.ModelProto:
    """(batch, height, width, 3) uint8 -> embeddings, with all that a user of the file needs in its metadata."""
    example = torch.zeros(2, *encoder.spec.preprocessing.shape, 3, dtype=torch.uint8)
    graph = trace(encoder, lambda model, pixels: model(pixels.permute(0, 3, 1, 2).float() / 255).embedding, example)
    metadata = {SPEC_KEY: encoder.spec.to_json()}
    if (background := background_of(encoder.postprocess)) is not None:
        metadata[BACKGROUND_KEY] = base64.b64encode(background.astype("<f2").tobytes()).decode()
    onnx.helper.set_model_props(graph, metadata)
    return graph


def with_checksum(serialised: bytes) -> bytes:
    """Protobuf merges messages that follow one another, so the entry can come after the bytes that it covers."""
    entry = onnx.StringStringEntryProto(key=CHECKSUM_KEY, value=checksum(serialised))
    return serialised + onnx.ModelProto(metadata_props=[entry]).SerializeToString()


class _Calibration(CalibrationDataReader):
    def __init__(self, batches: Iterable[np.ndarray]) -> None:
        self._batches = ({INPUT: batch} for batch in batches)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._batches, None)


def to_int8(graph: onnx.ModelProto, batches: Iterable[np.ndarray], reduce_range: bool) -> bytes:
    """Quantises the backbone. Normalisation, pooling and the projection stay in fp32."""
    with TemporaryDirectory() as folder, _quiet():
        source, target = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(graph, source)
        quantize_static(
            source,
            target,
            _Calibration(batches),
            op_types_to_quantize=["Conv", "MatMul", "Add", "Relu", "MaxPool"],
            per_channel=True,
            reduce_range=reduce_range,
            activation_type=QuantType.QUInt8,
        )
        return target.read_bytes()
