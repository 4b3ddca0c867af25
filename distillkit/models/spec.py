"""A model's description: everything but its weights. Nothing here imports torch."""

from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError

from distillkit.errors import DistillkitError
from distillkit.files import parse_versioned
from distillkit.recipe.schema import Pool

MODEL_FORMAT = 2  # 2 added extra_pool
USUAL_CROP = 0.875
WEIGHTS, DESCRIPTION = "model.safetensors", "model.json"


class Preprocessing(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    size: PositiveInt
    # The short side is resized to size / crop_fraction and the centre cut out. None squashes the whole image.
    crop_fraction: Annotated[float, Field(gt=0, le=1)] | None = USUAL_CROP
    interpolation: Literal["bilinear", "bicubic", "lanczos"] = "bilinear"
    mean: tuple[float, float, float]
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]

    @property
    def decode_size(self) -> int:
        """Decoding well above the needed size leaves the final filter enough to work with."""
        return round(self.size * max(1.6, 1.4 / (self.crop_fraction or 1)))

    def box(self, width: int, height: int) -> tuple[float, float, float, float]:
        """The part of the image that the model sees, rounded as torchvision's Resize and CenterCrop round it."""
        if self.crop_fraction is None:
            return 0, 0, width, height
        short = int(self.size / self.crop_fraction + 1e-6)
        edges = []
        for side in (width, height):
            resized = short * side // min(width, height)
            start = round((resized - self.size) / 2)
            edges.append((start * side / resized, (start + self.size) * side / resized))
        return edges[0][0], edges[1][0], edges[0][1], edges[1][1]

    def pixels(self, image: Image.Image) -> np.ndarray:
        """(size, size, 3) uint8."""
        resample = Image.Resampling[self.interpolation.upper()]
        return np.asarray(image.resize((self.size, self.size), resample, self.box(*image.size)))


class ModelSpec(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    format: int = MODEL_FORMAT
    backbone: str
    # What rebuilds the backbone offline: timm's architecture and arguments, or the digest of the user's code.
    architecture: str | None = None
    arguments: dict[str, object] = {}
    code_digest: str | None = None
    pool: Pool
    extra_stages: tuple[Literal[1, 2, 3], ...] = ()  # pooled, they go into the projection beside the last stage
    extra_pool: Literal["avg", "gem"] = "avg"
    dim: int
    projected: bool
    normalize: bool = True
    preprocessing: Preprocessing
    space: str = ""

    @classmethod
    def parse(cls, text: str | bytes, source: object) -> "ModelSpec":
        try:
            return cls.model_validate(parse_versioned(text, MODEL_FORMAT, source) | {"format": MODEL_FORMAT})
        except ValidationError as error:
            found = error.errors()[0]
            raise DistillkitError(f"{source} is damaged: {'.'.join(map(str, found['loc']))}: {found['msg']}") from None

    @classmethod
    def of_folder(cls, folder: Path) -> "ModelSpec":
        if not (folder / DESCRIPTION).is_file():
            inside = " or ".join(str(path.parent) for path in sorted(folder.glob(f"*/{DESCRIPTION}")))
            reason = f"has no {DESCRIPTION}" if folder.exists() else "does not exist"
            raise DistillkitError(f"the model {folder} {reason}" + (f"; did you mean {inside}?" if inside else ""))
        return cls.parse((folder / DESCRIPTION).read_bytes(), folder / DESCRIPTION)

    def preprocessed(self, **changes: object) -> "ModelSpec":
        return self.model_copy(update={"preprocessing": self.preprocessing.model_copy(update=changes)})
