"""A model's description: everything but its weights. Nothing here imports torch."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError

from distillkit.errors import DistillkitError
from distillkit.files import parse_versioned

MODEL_FORMAT = 6  # 6 has `detects_copies`
USUAL_CROP = 0.875
WEIGHTS, DESCRIPTION = "model.safetensors", "model.json"


class Preprocessing(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    size: PositiveInt  # the input's width
    aspect: PositiveFloat = 1  # its height / width
    # The image is resized to the input's shape / crop_fraction and the centre cut out. None squashes the whole image.
    crop_fraction: Annotated[float, Field(gt=0, le=2)] | None = USUAL_CROP
    # How much of that narrowing is a zoom. Training then shows the model only the middle 1 / zoom of each view.
    zoom: Annotated[float, Field(ge=1)] = 1.0
    # How it is resized: so that it covers that shape, is stretched to it, or lies within it on the mean colour.
    fit: Literal["crop", "squash", "pad"] = "crop"
    interpolation: Literal["bilinear", "bicubic", "lanczos"] = "bilinear"
    mean: tuple[float, float, float]
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]

    @property
    def shape(self) -> tuple[int, int]:
        """The input's height and width."""
        return round(self.size * self.aspect), self.size

    @property
    def framing(self) -> dict[str, object]:
        """What decides the part of an image that the model sees."""
        return {"crop_fraction": self.crop_fraction, "zoom": self.zoom, "fit": self.fit, "aspect": self.aspect}

    @property
    def rule(self) -> dict[str, object]:
        """All that decides the pixels of an image that is embedded."""
        return self.model_dump(exclude={"zoom"})

    @property
    def view_size(self) -> int:
        """The width of a whole training view, at this model's scale."""
        return round(self.size * self.zoom)

    @property
    def decode_size(self) -> int:
        """Decoding well above the needed size leaves the final filter enough to work with."""
        return round(max(self.shape) * max(1.6, 1.4 / (self.crop_fraction or 1)))

    @property
    def fill(self) -> tuple[int, ...]:
        """The colour of what lies beyond the image."""
        return tuple(round(255 * value) for value in self.mean) if self.fit == "pad" else (0, 0, 0)

    def _resized(self, width: int, height: int) -> tuple[int, int]:
        """The image's width and height before the centre is cut out, rounded as torchvision and timm round them."""
        if self.crop_fraction is None:
            return self.shape[::-1]
        tall, wide = (int(side / self.crop_fraction + 1e-6) for side in self.shape)
        if self.fit == "squash":
            return wide, tall
        if self.fit == "crop" and wide == tall:
            return wide * width // min(width, height), wide * height // min(width, height)
        shrink = (max if self.fit == "pad" else min)(width / wide, height / tall)
        return max(1, round(width / shrink)), max(1, round(height / shrink))

    def _corner(self, resized: tuple[int, int]) -> list[int]:
        """Where the input starts in the resized image; below zero where it is padded."""
        spare = (side - wanted for side, wanted in zip(resized, self.shape[::-1]))
        return [round(extra / 2) if extra >= 0 else -(-extra // 2) for extra in spare]

    def box(self, width: int, height: int) -> tuple[float, float, float, float]:
        """The part of the image that the model sees. It reaches beyond an image that is padded."""
        wide, tall = self._resized(width, height)
        (left, top), (rows, columns) = self._corner((wide, tall)), self.shape
        return left * width / wide, top * height / tall, (left + columns) * width / wide, (top + rows) * height / tall

    def pixels(self, image: Image.Image) -> np.ndarray:
        """(height, width, 3) uint8."""
        resample, wanted = Image.Resampling[self.interpolation.upper()], self.shape[::-1]
        resized = self._resized(*image.size)
        if resized[0] >= wanted[0] and resized[1] >= wanted[1]:
            return np.asarray(image.resize(wanted, resample, self.box(*image.size)))
        canvas, (left, top) = Image.new("RGB", wanted, self.fill), self._corner(resized)
        canvas.paste(image.resize(resized, resample), (-left, -top))
        return np.asarray(canvas)


class PartSpec(BaseModel):
    """A pooling or a post-processor."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    type: str
    options: dict[str, Any] = {}
    code_digest: str | None = None  # of a plugin, when the model was made

    @property
    def name(self) -> str:
        """The same, however the plugin's file or module was named."""
        return self.type.rpartition(":")[2].partition("#")[0]


class ModelSpec(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    format: int = MODEL_FORMAT  # that it was read in
    backbone: str
    # What rebuilds the backbone offline: timm's architecture and arguments, or the digest of the user's code.
    architecture: str | None = None
    arguments: dict[str, object] = {}
    code_digest: str | None = None
    dropped_blocks: tuple[str, ...] = ()  # the backbone's modules that pass their input on unchanged
    pool: PartSpec
    extra_stages: tuple[Literal[1, 2, 3], ...] = ()  # pooled beside the last stage
    extra_pool: Literal["avg", "gem", "max"] = "avg"
    projection_dim: PositiveInt | None = None
    postprocess: tuple[PartSpec, ...] = ()
    dim: int = 0
    normalize: bool = True
    preprocessing: Preprocessing
    space: str = ""  # empty until a run names it
    distilled_at: int | None = None  # the size at which it was taught its teacher's space
    detects_copies: bool | None = None  # earlier formats do not say

    @property
    def users_parts(self) -> list[PartSpec]:
        return [part for part in (self.pool, *self.postprocess) if part.code_digest]

    @classmethod
    def parse(cls, text: str | bytes, source: object) -> "ModelSpec":
        stored = parse_versioned(text, MODEL_FORMAT, source)
        try:
            spec = cls.model_validate(stored if stored["format"] >= 4 else _from_format_3(stored))
        except ValidationError as error:
            found = error.errors()[0]
            raise DistillkitError(f"{source} is damaged: {'.'.join(map(str, found['loc']))}: {found['msg']}") from None
        # Earlier formats do not say. `restore_encoder` can tell from the weights.
        return spec if "distilled_at" in stored else spec.model_copy(update={"distilled_at": spec.preprocessing.size})

    @classmethod
    def of_folder(cls, folder: Path) -> "ModelSpec":
        if not (folder / DESCRIPTION).is_file():
            inside = " or ".join(str(path.parent) for path in sorted(folder.glob(f"*/{DESCRIPTION}")))
            reason = f"has no {DESCRIPTION}" if folder.exists() else "does not exist"
            raise DistillkitError(f"the model {folder} {reason}" + (f"; did you mean {inside}?" if inside else ""))
        return cls.parse((folder / DESCRIPTION).read_bytes(), folder / DESCRIPTION)

    def to_json(self) -> str:
        # pydantic's own refuses a path that is not UTF-8.
        return json.dumps(self.model_dump() | {"format": MODEL_FORMAT}, indent=2, default=str) + "\n"

    def preprocessed(self, **changes: object) -> "ModelSpec":
        return self.model_copy(update={"preprocessing": self.preprocessing.model_copy(update=changes)})

    def zoomed_into(self, other: "ModelSpec", zoom: float) -> "ModelSpec":
        """Seeing the middle 1 / zoom of each side of what the other sees. A whole, squashed image has no such crop."""
        seen = other.preprocessing
        if not seen.crop_fraction:
            return self
        return self.preprocessed(crop_fraction=seen.crop_fraction / zoom, zoom=seen.zoom * zoom)

    def seeing_whole_images(self) -> "ModelSpec":
        return self.preprocessed(crop_fraction=None, zoom=1.0)


def _from_format_3(stored: dict[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 lack only keys that have defaults."""
    kept = {key: value for key, value in stored.items() if key != "projected"}
    projection_dim = stored.get("dim") if stored.get("projected") else None
    return kept | {"pool": {"type": stored.get("pool")}, "projection_dim": projection_dim}
