"""Turning an encoder into an ONNX graph."""

import base64
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import onnx
import torch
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
def quiet() -> Iterator[None]:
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
        with quiet():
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


def with_metadata(serialised: bytes, key: str, value: str) -> bytes:
    """Protobuf merges messages that follow one another, so an entry can simply come after the graph."""
    entry = onnx.StringStringEntryProto(key=key, value=value)
    return serialised + onnx.ModelProto(metadata_props=[entry]).SerializeToString()


def with_checksum(serialised: bytes) -> bytes:
    return with_metadata(serialised, CHECKSUM_KEY, checksum(serialised))
