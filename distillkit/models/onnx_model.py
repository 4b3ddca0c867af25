"""Running an exported model in onnxruntime, without torch."""

import base64
from pathlib import Path

import numpy as np
import onnxruntime

from distillkit.errors import DistillkitError
from distillkit.files import checksum
from distillkit.models.base import Model, cpu_batch
from distillkit.models.spec import ModelSpec
from distillkit.threads import cpu_count

INPUT, OUTPUT = "pixels", "embeddings"
SPEC_KEY, BACKGROUND_KEY = "distillkit", "distillkit.background"
ONE_BY_ONE_KEY = "distillkit.one_image_a_call"
CHECKSUM_KEY = "distillkit.xxh3_128"
CHECKSUM_BYTES = 2 + 2 + len(CHECKSUM_KEY) + 2 + 32  # the entry, its key and its value each have a tag and a length


def open_session(model: bytes, threads: int | None = None) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or cpu_count()
    options.log_severity_level = 3
    # Its threads would otherwise keep spinning after a call, on the cores that decoding and torch need next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def run_each(session: onnxruntime.InferenceSession, images: np.ndarray) -> np.ndarray:
    return np.concatenate([session.run(None, {INPUT: image[None]})[0] for image in images])


class OnnxModel(Model):
    def __init__(self, path: Path) -> None:
        data = path.read_bytes()
        covered, entry = memoryview(data)[:-CHECKSUM_BYTES], data[-CHECKSUM_BYTES:]
        if CHECKSUM_KEY.encode() in entry and not entry.endswith(checksum(covered).encode()):
            raise DistillkitError(f"{path} is damaged, or was edited after its export: its checksum does not match")
        try:
            self._session = open_session(data)
        except Exception as error:  # onnxruntime's errors share no base class
            raise DistillkitError(f"{path} is not a readable ONNX model") from error
        metadata = self._session.get_modelmeta().custom_metadata_map
        self.spec = ModelSpec.parse(metadata.get(SPEC_KEY, ""), path)
        self.batch = cpu_batch(self.spec.preprocessing.size)
        self._one_by_one = ONE_BY_ONE_KEY in metadata
        self.background = None
        if BACKGROUND_KEY in metadata:
            values = np.frombuffer(base64.b64decode(metadata[BACKGROUND_KEY]), "<f2")
            self.background = values.reshape(-1, self.spec.dim).astype(np.float32)

    def embed_pixels(self, pixels: np.ndarray) -> np.ndarray:
        return run_each(self._session, pixels) if self._one_by_one else self._session.run(None, {INPUT: pixels})[0]
