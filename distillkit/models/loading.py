"""Opening a model of either kind, importing torch only for a folder."""

from pathlib import Path

from distillkit.files import PathLike
from distillkit.models.base import Model
from distillkit.recipe.plugins import Trusted, trusted_places


def load_model(path: PathLike, device: str = "auto", trust_code: Trusted = ()) -> Model:
    """A saved model folder, or an exported ONNX file (which runs on the CPU).

    `trust_code` names the file of a teacher that came from a function, without which its folder does not load.
    """
    if Path(path).is_file():
        from distillkit.models.onnx_model import OnnxModel

        return OnnxModel(Path(path))
    from distillkit.models.device import choose_device
    from distillkit.models.saved import load_encoder
    from distillkit.models.torch_model import TorchModel

    return TorchModel(load_encoder(Path(path), trusted_places(trust_code)).place(choose_device(device)))
