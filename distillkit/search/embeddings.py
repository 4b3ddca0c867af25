"""Embedding files in bulk."""

from collections.abc import Iterable, Sequence
from itertools import compress
from pathlib import Path

import numpy as np

from distillkit.console import log
from distillkit.data.listing import find_images
from distillkit.data.source import ImageSource
from distillkit.errors import DistillkitError, UnreadableImage
from distillkit.files import PathLike, check_output_file, replacing
from distillkit.models.base import Model, readable_in
from distillkit.models.loading import load_model
from distillkit.recipe.plugins import Trusted
from distillkit.results import EmbeddedFiles


def embed_sources(model: Model, sources: Sequence[ImageSource]) -> tuple[list[ImageSource], np.ndarray]:
    """The readable images and their embeddings. The others are named in warnings."""

    def skip(row: int, error: UnreadableImage) -> None:
        log.warning("left out %s: %s", sources[row].key, error.reason)

    vectors = model.embed_readable(sources, skip)
    readable = readable_in(vectors)
    return list(compress(sources, readable)), vectors if readable.all() else vectors[readable]


def embed_files(model: Model, paths: Iterable[str]) -> tuple[list[str], np.ndarray]:
    readable, vectors = embed_sources(model, [ImageSource(path) for path in paths])
    return [source.key for source in readable], vectors


def embed(
    model: PathLike,
    images: PathLike | Iterable[PathLike],
    out: PathLike,
    device: str = "auto",
    overwrite: bool = False,
    trust_code: Trusted = (),
) -> EmbeddedFiles:
    """Write an .npz with the arrays `embeddings`, `paths` and `space`.

    Args:
        model: A model folder, or an exported ONNX file.
        images: Files and folders. Unreadable images are named in warnings and left out.
        out: The .npz file to write.
        device: `cpu`, `cuda`, `cuda:N`, or `auto` for a GPU if there is one.
        overwrite: Whether an existing file is replaced.
        trust_code: The files, modules or classes that the model may run.

    Returns:
        The counts of embedded and unreadable images, and the model's space.
    """
    check_output_file(Path(out), (".npz",), overwrite)
    found = find_images(images)
    loaded = load_model(model, device, trust_code)
    paths, vectors = embed_files(loaded, found)
    if not paths:
        raise DistillkitError("none of the images could be read")
    with replacing(Path(out)) as scratch, scratch.open("wb") as file:
        np.savez(file, embeddings=vectors, paths=np.array(paths), space=np.array(loaded.spec.space))
    return {"embedded": len(paths), "unreadable": len(found) - len(paths), "space": loaded.spec.space}
