"""Embedding files in bulk."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from distillkit.console import log
from distillkit.data.listing import find_images
from distillkit.errors import DistillkitError
from distillkit.files import PathLike, check_output_file, replacing
from distillkit.models.base import Model, readable_in
from distillkit.models.loading import load_model
from distillkit.recipe.plugins import Trusted


def embed_files(model: Model, paths: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """The readable files and their embeddings. The others are named in warnings."""
    vectors = model.embed_readable(paths, lambda row, error: log.warning("left out %s: %s", paths[row], error.reason))
    readable = readable_in(vectors)
    return [path for path, kept in zip(paths, readable) if kept], vectors if readable.all() else vectors[readable]


def embed(
    model: PathLike,
    images: PathLike | Iterable[PathLike],
    out: PathLike,
    device: str = "auto",
    overwrite: bool = False,
    trust_code: Trusted = (),
) -> dict[str, Any]:
    """Write an .npz with the arrays `embeddings`, `paths` and `space`."""
    check_output_file(Path(out), (".npz",), overwrite)
    found = find_images(images)
    loaded = load_model(model, device, trust_code)
    paths, vectors = embed_files(loaded, found)
    if not paths:
        raise DistillkitError("none of the images could be read")
    with replacing(Path(out)) as scratch, scratch.open("wb") as file:
        np.savez(file, embeddings=vectors, paths=np.array(paths), space=np.array(loaded.spec.space))
    return {"embedded": len(paths), "unreadable": len(found) - len(paths), "space": loaded.spec.space}
