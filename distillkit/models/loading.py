"""Opening a model of either kind, importing torch only for a folder."""

from pathlib import Path

from distillkit.files import PathLike
from distillkit.models.base import Model


def load_model(path: PathLike, device: str = "auto") -> Model:
    """A saved model folder, or an exported ONNX file (which runs on the CPU)."""
    if Path(path).is_file():
        from distillkit.models.onnx_model import OnnxModel

        return OnnxModel(Path(path))
    from distillkit.models.device import choose_device
    from distillkit.models.saved import load_encoder
    from distillkit.models.torch_model import TorchModel

    return TorchModel(load_encoder(Path(path)).place(choose_device(device)))
