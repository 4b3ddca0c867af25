"""Exporting a model to ONNX, with proof that it still does its job."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from distillkit.console import log
from distillkit.data.images import load_image
from distillkit.data.listing import find_images
from distillkit.data.source import ImageSource
from distillkit.errors import DistillkitError
from distillkit.evaluation.cost import latency_ms
from distillkit.evaluation.neighbours import cosines
from distillkit.evaluation.ranking import ArrayGallery, rank_others
from distillkit.experiments.evaluate import load_networks, open_own_data, scoring_recipe
from distillkit.experiments.folder import MARKER, MODELS
from distillkit.experiments.scoring import Scoring
from distillkit.files import PathLike, check_output_file, replacing
from distillkit.models.base import Model
from distillkit.models.encoder import Encoder
from distillkit.models.onnx_export import to_onnx, with_checksum, with_metadata
from distillkit.models.onnx_model import ONE_BY_ONE_KEY, OnnxModel
from distillkit.models.quantisation import is_dynamic, to_faithful_int8
from distillkit.models.saved import load_encoder
from distillkit.models.torch_model import TorchModel
from distillkit.recipe.plugins import Trusted, trusted_places
from distillkit.report.tables import judged_setting
from distillkit.search.embeddings import embed_sources
from distillkit.tasks.unlabelled import TOP, overlap, warn_if_few

MIN_COSINE, WANTED_INT8_COSINE, MIN_INT8_COSINE = 0.9999, 0.985, 0.9
CALIBRATION_IMAGES, COMPARED_IMAGES = 192, 1000
TIMED_CALLS = 50


def export(
    model: PathLike,
    out: PathLike,
    int8: bool = False,
    images: PathLike | Iterable[PathLike] = (),
    overwrite: bool = False,
    trust_code: Trusted = (),
) -> dict[str, Any]:
    """Write a model as ONNX, if it gives torch's embeddings. The file needs no plugin's code.

    Args:
        model: A model folder.
        out: The .onnx file to write.
        int8: Whether to quantise it, as far as a cosine of 0.99 allows.
        images: Files or folders to calibrate and check on. For int8 they default to the data of the model's run.
        overwrite: Whether an existing file is replaced.
        trust_code: The files, modules or classes that the model may run.

    Returns:
        `cosine_to_torch`, `latency_ms`, `space` and `megabytes`. For int8 also `int8_cosine`, `int8_share`,
        `fp32_latency_ms`, and what it does to the score.
    """
    folder, target, trusted = Path(model).resolve(), Path(out), trusted_places(trust_code)
    check_output_file(target, (".onnx",), overwrite)
    if folder.is_file():
        raise DistillkitError(f"{model} is a file; export takes a model folder")
    encoder = load_encoder(folder, trusted)
    paths = find_images(images, allow_none=not images)
    if int8 and not paths and not (folder.name in MODELS and (folder.parent / MARKER).exists()):
        raise DistillkitError("--int8 needs images like your queries to calibrate on; give them with --images")
    run = _own_run(folder, trusted) if int8 and not paths else None
    sources = run.scoring.data.splits.train if run else [ImageSource(path) for path in paths]
    with replacing(target) as scratch:
        facts = write_checked(encoder, scratch, sources, int8, run)
    if int8 and facts["int8_cosine"] < WANTED_INT8_COSINE:
        log.warning(
            "on images that it was not calibrated on, the int8 file has a cosine of only %.3f", facts["int8_cosine"]
        )
    if int8 and facts["latency_ms"] > facts["fp32_latency_ms"]:
        log.warning("on this processor, the int8 file is no faster than one without --int8")
    return facts


def write_checked(
    encoder: Encoder, scratch: Path, sources: Sequence[ImageSource], int8: bool, run: "RunScore | None"
) -> dict[str, Any]:
    """Raises if the file that it wrote must not be used."""
    exact = TorchModel(encoder)
    sources = [sources[row] for row in np.random.default_rng(0).permutation(len(sources))]
    sources, expected = embed_sources(
        exact, sources[: CALIBRATION_IMAGES + COMPARED_IMAGES * (not run) if int8 else 16]
    )
    if int8 and len(sources) < 8:
        raise DistillkitError(f"--int8 needs at least 8 readable images, not {len(sources)}")
    graph = to_onnx(encoder)
    scratch.write_bytes(with_checksum(graph.SerializeToString()))
    exported = OnnxModel(scratch)
    facts: dict[str, Any] = {"cosine_to_torch": _check(exported, exact, sources[:16], expected[:16])}
    if int8:
        facts["fp32_latency_ms"] = latency_ms(exported, TIMED_CALLS)
        used = min(CALIBRATION_IMAGES, len(sources) if run else len(sources) // 2)
        content, facts["int8_share"] = int8_file(graph, pixels_of(sources[:used], encoder))
        scratch.write_bytes(content)
        exported = OnnxModel(scratch)
        if run:
            facts |= run.compare(exported)
        else:
            facts |= _compare(exported.embed(sources[used:]), expected[used:], encoder.spec.normalize)
        if facts["int8_cosine"] < MIN_INT8_COSINE:
            raise DistillkitError(f"int8 ruins this model (cosine {facts['int8_cosine']:.2f}); export it without")
    facts["latency_ms"] = latency_ms(exported, TIMED_CALLS)
    return facts | {"space": encoder.spec.space, "megabytes": scratch.stat().st_size / 1e6}


def pixels_of(sources: Sequence[ImageSource], encoder: Encoder) -> np.ndarray:
    rule = encoder.spec.preprocessing
    return np.stack([rule.pixels(load_image(source, rule.decode_size)) for source in sources])


def int8_file(graph: onnx.ModelProto, pixels: np.ndarray) -> tuple[bytes, float]:
    """Its content, and the share of the weights that are int8."""
    content, share = to_faithful_int8(graph, pixels)
    if share and is_dynamic(graph):
        content = with_metadata(content, ONE_BY_ONE_KEY, "true")
    return with_checksum(content), share


def _check(exported: Model, exact: Model, sources: Sequence[ImageSource], expected: np.ndarray) -> float:
    """On noise, in batches of other sizes than the traced one, and on the user's images."""
    noise = np.random.default_rng(0).integers(0, 256, (4, *exact.spec.preprocessing.shape, 3), np.uint8)
    found = np.concatenate(
        [exported.embed_pixels(noise[:1]), exported.embed_pixels(noise[1:]), exported.embed(sources)]
    )
    worst = float(cosines(found, np.concatenate([exact.embed_pixels(noise), expected])).min())
    if not worst >= MIN_COSINE:
        raise DistillkitError(f"the ONNX graph differs from torch (cosine {worst:.5f}), so it was not written")
    return worst


def _compare(found: np.ndarray, expected: np.ndarray, unit: bool) -> dict[str, float]:
    """Without labels, the score is how much of fp32's top 10 the int8 queries keep."""
    warn_if_few(len(found))
    kept = overlap(*(rank_others(queries, ArrayGallery(expected, unit), TOP) for queries in (found, expected)))
    return {"int8_cosine": float(cosines(found, expected).mean()), "agreement_at_10_with_fp32": float(kept.mean())}


def _own_run(model: Path, trusted: Sequence[str]) -> "RunScore":
    networks = load_networks(model.parent, trusted)
    try:
        recipe = scoring_recipe(model.parent, networks, {"runtime.device": "cpu"})
        data = open_own_data(model.parent, recipe)
    except DistillkitError as error:
        raise DistillkitError(f"{error}\nThe run's data is needed for --int8, unless you give --images") from error
    return RunScore(model.name, Scoring(networks, recipe, data))


@dataclass
class RunScore:
    """Scores an export of one of a run's models on the held-out images, as the run did."""

    role: str
    scoring: Scoring

    def compare(self, quantised: Model) -> dict[str, float]:
        scorer, settings, metric = self.scoring.data.test, self.scoring.settings, self.scoring.data.task.headline
        query_model, gallery_model = settings[judged_setting(settings) if self.role == "student" else self.role]
        before = scorer.embed(query_model, gallery_model, self.scoring.teacher)
        after = replace(before, queries=quantised.embed(before.query_items))
        if query_model is gallery_model:
            rows = after.queries if after.same_images else quantised.embed(after.gallery_items)
            after.gallery = replace(before.gallery, rows=rows)
        fp32, int8 = (scorer.task.score(embedded)[metric] for embedded in (before, after))
        return {
            "int8_cosine": float(cosines(after.queries, before.queries).mean()),
            f"{metric}_fp32": fp32,
            f"{metric}_int8": int8,
            f"{metric}_change": int8 - fp32,
        }
