"""Exporting a model to ONNX, with proof that it still does its job."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from distillkit.console import log
from distillkit.data.dataset import FEW_TO_RANK
from distillkit.data.images import load_image
from distillkit.data.listing import find_images
from distillkit.errors import DistillkitError
from distillkit.evaluation.neighbours import cosines, nearest
from distillkit.evaluation.protocols import AGREEMENT_RANK, overlap
from distillkit.experiments.evaluate import load_networks, open_own_data
from distillkit.experiments.folder import MARKER, MODELS
from distillkit.experiments.scoring import settings_for
from distillkit.files import PathLike, check_output_file, replacing
from distillkit.models.base import Model
from distillkit.models.onnx_export import to_int8, to_onnx, with_checksum
from distillkit.models.onnx_model import OnnxModel
from distillkit.models.saved import load_encoder
from distillkit.models.torch_model import TorchModel
from distillkit.recipe.plugins import Trusted, trusted_places
from distillkit.report.tables import judged_setting
from distillkit.search.embeddings import embed_files

MIN_COSINE, MIN_INT8_COSINE = 0.9999, 0.9
CALIBRATION_IMAGES, COMPARED_IMAGES = 128, 1000


def export(
    model: PathLike,
    out: PathLike,
    int8: bool = False,
    images: PathLike | Iterable[PathLike] = (),
    overwrite: bool = False,
    trust_code: Trusted = (),
) -> dict[str, Any]:
    """Returns what was measured. For int8, `images` default to the data of the run that the model is in."""
    folder, target, trusted = Path(model).resolve(), Path(out), trusted_places(trust_code)
    check_output_file(target, (".onnx",), overwrite)
    if folder.is_file():
        raise DistillkitError(f"{model} is a file; export takes a model folder")
    encoder = load_encoder(folder, trusted)
    exact, paths = TorchModel(encoder), find_images(images, allow_none=not images)
    if int8 and not paths and not (folder.name in MODELS and (folder.parent / MARKER).exists()):
        raise DistillkitError("--int8 needs images like your queries to calibrate on; give them with --images")
    run = _RunData(folder, trusted) if int8 and not paths else None
    paths = np.random.default_rng(0).permutation(run.train if run else paths).tolist()
    paths, expected = embed_files(exact, paths[: CALIBRATION_IMAGES + COMPARED_IMAGES * (not run) if int8 else 16])
    if int8 and len(paths) < 8:
        raise DistillkitError(f"--int8 needs at least 8 readable images, not {len(paths)}")
    graph = to_onnx(encoder)
    with replacing(target) as scratch:
        scratch.write_bytes(with_checksum(graph.SerializeToString()))
        facts: dict[str, Any] = {"cosine_to_torch": _check(OnnxModel(scratch), exact, paths[:16], expected[:16])}
        if int8:
            used = min(CALIBRATION_IMAGES, len(paths) if run else len(paths) // 2)
            shape = encoder.spec.preprocessing
            batches = (shape.pixels(load_image(path, shape.decode_size))[None] for path in paths[:used])
            # The file may run on a processor without VNNI, where full-range weights overflow.
            scratch.write_bytes(with_checksum(to_int8(graph, batches, reduce_range=True)))
            quantised = OnnxModel(scratch)
            facts |= run.compare(quantised) if run else _compare(quantised.embed(paths[used:]), expected[used:])
            if facts["int8_cosine"] < MIN_INT8_COSINE:
                raise DistillkitError(f"int8 ruins this model (cosine {facts['int8_cosine']:.2f}); export it without")
    return facts | {"space": encoder.spec.space, "megabytes": target.stat().st_size / 1e6}


def _check(exported: Model, exact: Model, paths: list[str], expected: np.ndarray) -> float:
    """On noise, in batches of other sizes than the traced one, and on the user's images."""
    noise = np.random.default_rng(0).integers(0, 256, (4, *exact.spec.preprocessing.shape, 3), np.uint8)
    found = np.concatenate([exported.embed_pixels(noise[:1]), exported.embed_pixels(noise[1:]), exported.embed(paths)])
    worst = float(cosines(found, np.concatenate([exact.embed_pixels(noise), expected])).min())
    if not worst >= MIN_COSINE:
        raise DistillkitError(f"the ONNX graph differs from torch (cosine {worst:.5f}), so it was not written")
    return worst


def _compare(found: np.ndarray, expected: np.ndarray) -> dict[str, float]:
    """Without labels, the score is how much of fp32's top 10 the int8 queries keep."""
    if len(found) < FEW_TO_RANK:
        log.warning("any top 10 covers much of %d images, so judge by the cosine, or give more", len(found))
    kept = overlap(*(nearest(queries, expected, AGREEMENT_RANK, True) for queries in (found, expected)))
    return {"int8_cosine": float(cosines(found, expected).mean()), "agreement_at_10_with_fp32": float(kept.mean())}


class _RunData:
    """Calibrates on a run's training images, and scores on its held-out ones as the run did."""

    def __init__(self, model: Path, trusted: Sequence[str]) -> None:
        self.role, self.networks = model.name, load_networks(model.parent, trusted)
        try:
            self.resources = open_own_data(model.parent, self.networks, {"runtime.device": "cpu"})
        except DistillkitError as error:
            raise DistillkitError(f"{error}\nThe run's data is needed for --int8, unless you give --images") from error
        self.train = [item.path for item in self.resources.dataset.train]

    def compare(self, quantised: Model) -> dict[str, float]:
        scorer, teacher = self.resources.test, self.networks.get("teacher")
        settings = settings_for(self.networks, self.resources)
        query_model, gallery_model = settings[judged_setting(settings) if self.role == "student" else self.role]
        before = scorer.embed(query_model, gallery_model)
        after = replace(before, queries=quantised.embed(item.path for item in before.query_items))
        if query_model is gallery_model:
            after.gallery = after.queries if after.same_images else quantised.embed(i.path for i in after.gallery_items)
        fp32, int8 = (scorer.score_embedded(embedded, teacher)[scorer.headline] for embedded in (before, after))
        return {
            "int8_cosine": float(cosines(after.queries, before.queries).mean()),
            f"{scorer.headline}_fp32": fp32,
            f"{scorer.headline}_int8": int8,
            f"{scorer.headline}_change": int8 - fp32,
        }
