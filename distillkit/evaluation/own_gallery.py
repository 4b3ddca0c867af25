"""Embeddings that a user already has."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from distillkit.console import log
from distillkit.data.tables import existing_file
from distillkit.errors import DistillkitError, first_line, some
from distillkit.models.base import Model, readable_in

SAMPLE = 32
MIN_COSINE, MIN_MEAN_COSINE = 0.9, 0.98
LENGTH_TOLERANCE = 0.02


@dataclass
class OwnGallery:
    """An .npz with the arrays `embeddings` and `paths`."""

    file: Path
    vectors: np.ndarray
    names: list[str]
    space: str | None  # known where `distillkit embed` wrote the file

    @classmethod
    def read(cls, file: Path) -> "OwnGallery":
        if not file.is_file():
            raise DistillkitError(f"{file} does not exist")
        try:
            with np.load(file, allow_pickle=False) as arrays:
                vectors, names = arrays["embeddings"].astype(np.float32, copy=False), arrays["paths"]
                space = str(arrays["space"]) if "space" in arrays else None
        except Exception as error:
            raise DistillkitError(
                f"{file} must be an .npz with the arrays `embeddings` (numbers) and `paths` (strings, not objects): "
                f"{first_line(error)}"
            ) from error
        if vectors.ndim != 2 or not len(vectors) or names.shape != (len(vectors),) or names.dtype.kind not in "US":
            raise DistillkitError(
                f"{file} has embeddings of shape {vectors.shape} and {names.size} paths of {names.dtype}"
            )
        if not np.isfinite(vectors.sum(1)).all():
            raise DistillkitError(f"{file} holds non-finite values")
        gallery = cls(file, vectors, [os.fsdecode(name) for name in names.tolist()], space)
        if repeated := [name for name, count in Counter(gallery.names).items() if count > 1]:
            raise DistillkitError(f"{file} lists some paths twice: {some(repeated)}")
        return gallery

    @cached_property
    def files(self) -> list[str | None]:
        """Each row's image, if it is here. Relative paths start at the working directory, or else at the file."""
        folders = os.getcwd(), os.path.dirname(os.path.abspath(self.file))
        return [existing_file(name, *folders) for name in self.names]

    def verify(self, model: Model) -> bool:
        """Refuse vectors that this model did not make. False if there are no images to try."""
        if self.space not in (None, model.spec.space):
            raise DistillkitError(f"{self.file} holds the space {self.space}, and the model's is {model.spec.space}")
        if self.vectors.shape[1] != model.spec.dim:
            raise DistillkitError(f"{self.file} has dimension {self.vectors.shape[1]}, and the model {model.spec.dim}")
        lengths = np.sqrt(np.einsum("nd,nd->n", self.vectors, self.vectors))
        if model.spec.normalize and np.abs(lengths - 1).max() > LENGTH_TOLERANCE:
            raise DistillkitError(
                f"the vectors in {self.file} are {lengths.min():.3g} to {lengths.max():.3g} long, but the model's have "
                "unit length. Normalise them yourself, or use a model made with teacher.normalize=false"
            )
        present = [row for row, path in enumerate(self.files) if path]
        rows = np.random.default_rng(0).permutation(present)[:SAMPLE].astype(int)
        again = model.embed_readable([self.files[row] for row in rows], lambda *_: None)
        readable = readable_in(again)
        if not readable.any():
            log.warning("%s is unverified: none of its images is here to embed again", self.file)
            return False
        again, given = again[readable], self.vectors[rows[readable]]
        # The cosine on unit vectors; on others it also falls with a difference in length.
        pairs = 2 * again @ given.T / (np.square(again).sum(1)[:, None] + np.square(given).sum(1))
        matches = pairs.diagonal()
        own_is_nearest = matches >= pairs.max(1) - 1e-4
        if matches.min() < MIN_COSINE or matches.mean() < MIN_MEAN_COSINE or own_is_nearest.mean() < 0.9:
            raise DistillkitError(
                f"{self.file} does not match the model: {len(given)} of its images, embedded again, have a mean cosine "
                f"of {matches.mean():.3f} (least {matches.min():.3f}) to their rows, and {own_is_nearest.sum()} are "
                "nearest to their own. Check the model, its preprocessing, and the order of the rows"
            )
        return True

    def rows_for(self, paths: Sequence[str]) -> np.ndarray:
        rows = {os.path.realpath(path): row for row, path in enumerate(self.files) if path}
        if missing := [path for path in paths if os.path.realpath(path) not in rows]:
            raise DistillkitError(f"{self.file} has no row for the gallery images {some(missing)}")
        return self.vectors[[rows[os.path.realpath(path)] for path in paths]]
