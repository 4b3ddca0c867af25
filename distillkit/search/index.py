"""Searching an index."""

import math
import os
from collections.abc import Iterable
from functools import partial
from typing import Any, Self

import numpy as np

from distillkit.console import log, progress
from distillkit.data.images import ImageLike
from distillkit.data.listing import find_images
from distillkit.errors import DistillkitError, some
from distillkit.files import PathLike, file_digest
from distillkit.ledger import claim_folder
from distillkit.models.base import Model, one_or_many, readable_in
from distillkit.recipe.plugins import Trusted
from distillkit.results import DuplicateGroup, Match, SearchResult, Threshold
from distillkit.search.embeddings import embed_files
from distillkit.search.layout import MARKER, recognise_index
from distillkit.search.reader import IndexedImages, Reader, Replaced
from distillkit.search.sources import search_verified, unread_result
from distillkit.search.store import Store
from distillkit.threads import map_ahead
from distillkit.verification.one_thread import opencv_on_one_thread

USUAL_MATCHES = 5


class Index:
    """An open index. It follows updates, and an index that replaces it.

    Args:
        path: The index folder.
        model: The model that embeds the queries, which must be of the index's space. By default the index's own.
        device: `cpu`, `cuda`, `cuda:N`, or `auto` for a GPU if there is one.
        trust_code: The files, modules or classes that the model may run.
    """

    def __init__(
        self, path: PathLike, model: PathLike | None = None, device: str = "auto", trust_code: Trusted = ()
    ) -> None:
        self._reader = Reader(path, model, device, trust_code)
        self._first_space = self.model.spec.space
        self._images = IndexedImages(self._reader, self.model)

    @property
    def model(self) -> Model:
        """The model that embeds the queries."""
        return self._reader.model

    @property
    def model_digest(self) -> str:
        """Of that model's ONNX file, or of its weights and preprocessing."""
        return self._reader.model_identity

    def close(self) -> None:
        self._reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        with self._reader.reading() as store:
            return store.count()

    def search(
        self, images: ImageLike | Iterable[ImageLike], k: int | None = None, verify: bool | None = None
    ) -> list[SearchResult]:
        """Find each image's sources with a copy detector, or its nearest indexed images with another model.

        Args:
            images: Files, folders, PIL images, or the bytes of image files.
            k: The most matches for a query. By default all that are verified, or without verification five.
            verify: Whether a match must be a proven copy. By default it must, with a copy detector.

        Returns:
            A result for each image, with its best match first. Without verification, a calibrated threshold applies.
        """
        if k is not None and k < 1:
            raise DistillkitError("search needs k >= 1")
        given: list[Any] = one_or_many(images)
        queries = [
            query for one in given for query in (find_images(one) if isinstance(one, str | os.PathLike) else [one])
        ]
        model = self._reader.follow()
        try:
            if model.detects_copies if verify is None else verify:
                return self._search_verified(queries, model, k)
            return self._search_nearest(queries, model, k or USUAL_MATCHES)
        except Replaced:
            return self.search(queries, k, verify)

    def _search_verified(self, queries: list[Any], model: Model, k: int | None) -> list[SearchResult]:
        if (images := self._images).model is not model:
            images = self._images = IndexedImages(self._reader, model)
        search_one, results = partial(search_verified, images=images, k=k), []
        with progress("searching", len(queries), shown=len(queries) > 8) as advance:
            for result in map_ahead(search_one, queries, 0 if len(queries) == 1 else None):
                results.append(result | self._size_caveat())
                advance()
        return results

    def _search_nearest(self, queries: list[Any], model: Model, k: int) -> list[SearchResult]:
        results = list(map(unread_result, queries))
        vectors = model.embed_readable(queries, lambda row, error: results[row].update(reason=error.reason))
        readable = np.flatnonzero(readable_in(vectors))
        with self._reader.reading(model) as store:
            threshold = self._threshold(store)
            caveats = self._threshold_caveat(store, threshold) | self._size_caveat()
            for row, matches in zip(readable, self._matches(vectors[readable], k)):
                matches = [match for match in matches if not threshold or match["score"] > threshold["score"]]
                results[row].update(status="match" if matches else "no_source", matches=matches, **caveats)
        return results

    def _threshold_caveat(self, store: Store, threshold: Threshold | None) -> dict[str, Any]:
        if not threshold:
            return {"no_threshold": "other_query_model" if store.get("thresholds") else "not_calibrated"}
        return {"stale_threshold": True} if threshold["stale"] else {}

    def _size_caveat(self) -> Any:
        size, gallery = self.model.spec.preprocessing.size, self._reader.store.description
        is_student = self.model.spec.distilled_at == size
        searches_its_student = gallery.distilled_at == gallery.size and size > (gallery.size or 0)
        if gallery.size in (None, size) or is_student or searches_its_student:
            return {}
        return {"size_mismatch": {"query": size, "index": gallery.size}}

    def search_embeddings(self, vectors: np.ndarray, k: int = USUAL_MATCHES) -> list[list[Match]]:
        """For each row of the (n, dim) `vectors`, the `k` best matches, whatever their score."""
        with self._reader.reading() as store:
            if store.description.space != self._first_space:
                raise DistillkitError(f"{self._reader.folder} now holds the index of another space; open it again")
            return self._matches(vectors, k)

    def _matches(self, vectors: np.ndarray, k: int) -> list[list[Match]]:
        return [[{"path": one.key, "score": one.score} for one in row] for row in self._reader.nearest(vectors, k)]

    def threshold(self) -> Threshold | None:
        """The calibration for this query model. It is `stale` once images were added: more of them match by chance."""
        with self._reader.reading() as store:
            return self._threshold(store)

    def _threshold(self, store: Store) -> Threshold | None:
        if not (thresholds := store.get("thresholds")):
            return None
        if self.model_digest not in thresholds:
            log.warning('the index is calibrated for another query model only, so no answer is "no source"')
            return None
        threshold = thresholds[self.model_digest]
        if stale := store.last_id() > threshold["last_id"]:
            log.warning("the no-source threshold is stale, since the index has grown; run `distillkit calibrate` again")
        return threshold | {"stale": stale}

    def calibrate(self, images: PathLike | Iterable[PathLike], false_match_rate: float = 0.01) -> Threshold:
        """Set the score below which a search without verification answers `no_source`.

        Args:
            images: Files and folders of images that are like the queries, and have no source in the index.
            false_match_rate: The share of such images that, in expectation, still match.

        Returns:
            The threshold, which is stored for this query model.
        """
        if not 0 < false_match_rate < 1:
            raise DistillkitError(f"the false-match rate must lie between 0 and 1, not {false_match_rate}")
        paths, vectors = embed_files(model := self._reader.follow(), find_images(images))
        passing = math.floor((len(paths) + 1) * false_match_rate + 1e-9)
        if passing < 1:
            needed = math.ceil(1 / false_match_rate - 1 - 1e-9)
            raise DistillkitError(f"a false-match rate of {false_match_rate} needs {needed} images, not {len(paths)}")
        with claim_folder(self._reader.folder, MARKER, False, recognise_index), self._reader.reading(model) as store:
            digests = {entry.digest for _, entry in store.entries().values()}
            if indexed := [path for path in paths if file_digest(path) in digests]:
                raise DistillkitError(
                    f"calibration needs images with no source, but these are indexed: {some(indexed)}"
                )
            best = sorted(matches[0]["score"] for matches in self._matches(vectors, 1) if matches)
            if len(best) < passing:
                raise DistillkitError("the index is empty")
            threshold: Threshold = {"score": best[-passing], "false_match_rate": false_match_rate, "images": len(paths)}
            stored = {self.model_digest: {**threshold, "last_id": store.last_id()}}
            store.set("thresholds", (store.get("thresholds") or {}) | stored)
        return threshold

    def duplicates(self, threshold: float | None = None, verify: bool | None = None) -> list[list[str]]:
        """The paths of each of the `duplicate_groups`."""
        return [[file["path"] for file in group["files"]] for group in self.duplicate_groups(threshold, verify)]

    def duplicate_groups(self, threshold: float | None = None, verify: bool | None = None) -> list[DuplicateGroup]:
        """Find the groups of duplicates within the index. No file is changed.

        Args:
            threshold: The score of embeddings above which two images are linked. Without verification, it is by
                default the calibrated one.
            verify: Whether a link must be a proven copy. By default it must, with a copy detector and no threshold.

        Returns:
            The groups, the largest first. Each has its files with their scores, and suggests one to keep.
        """
        from distillkit.search.duplicates import Duplicates  # scipy would slow the start of every search

        model = self._reader.follow()
        if verify is None:
            verify = model.detects_copies and threshold is None
        if not verify and threshold is None:
            if not (calibrated := self.threshold()):
                raise DistillkitError(
                    "pass --verify to list proven copies, or give a threshold, or run `distillkit calibrate` first"
                )
            threshold = calibrated["score"]
        with opencv_on_one_thread():
            return Duplicates(IndexedImages(self._reader, model), threshold, verify).find()
