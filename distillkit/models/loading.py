"""Opening a model of either kind, importing torch only for a folder."""

from pathlib import Path

from distillkit.files import PathLike
from distillkit.models.base import Model
from distillkit.recipe.plugins import Trusted, trusted_places


def load_model(path: PathLike, device: str = "auto", trust_code: Trusted = ()) -> Model:
    """Open a model, to embed images with.

    Args:
        path: A model folder, or an exported ONNX file, which runs on the CPU and without torch.
        device: `cpu`, `cuda`, `cuda:N`, or `auto` for a GPU if there is one.
        trust_code: The files, modules or classes of the model's own function, pooling or post-processors.

    Returns:
        The model. Its `embed` takes images, and its `spec` has its space and its preprocessing.
    """
    if Path(path).is_file():
        from distillkit.models.onnx_model import OnnxModel

        return OnnxModel(Path(path))
    from distillkit.models.device import choose_device
    from distillkit.models.saved import load_encoder
    from distillkit.models.torch_model import TorchModel

    return TorchModel(load_encoder(Path(path), trusted_places(trust_code)).place(choose_device(device)))
