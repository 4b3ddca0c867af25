"""Searching an index."""

import math
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import numpy as np

from distillkit.console import log, progress
from distillkit.data.images import ImageLike
from distillkit.data.inspection import stamp_of
from distillkit.data.listing import find_images
from distillkit.errors import DistillkitError, some
from distillkit.evaluation.ranking import NO_MATCH, rank
from distillkit.files import PathLike, file_digest
from distillkit.ledger import claim_folder
from distillkit.models.base import Model, one_or_many, readable_in
from distillkit.models.loading import load_model
from distillkit.models.spec import ModelSpec
from distillkit.recipe.plugins import Trusted, trusted_places
from distillkit.results import Match, SearchResult, Threshold
from distillkit.search.embeddings import embed_files
from distillkit.search.layout import MARKER, has_intact_copy, model_identity, read_description, recognise_index
from distillkit.search.store import Store

DUPLICATE_NEIGHBOURS = 16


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
        self._folder, self._device, self._trusted = Path(path).absolute(), device, trusted_places(trust_code)
        self._brings_model, self._model_identity = bool(model), ""
        if model:
            read_description(self._folder)  # a wrong path is then reported before torch is loaded
            self.model = load_model(model, device, self._trusted)
            self._model_identity = model_identity(Path(model))
        self._turn = threading.RLock()
        self._opened = ""  # the stamp of index.json
        self._follow()
        self._first_space = self.model.spec.space

    def _follow(self) -> Model:
        """Open the index that is in the folder now, unless that one is open."""
        with self._turn:
            while (stamp := self._stamp()) != self._opened:
                try:
                    self._open()
                    self._opened = stamp
                except DistillkitError:
                    if stamp == self._stamp():  # otherwise it was replaced meanwhile
                        raise
            return self.model

    def _stamp(self) -> str:
        with suppress(OSError):
            return stamp_of(os.stat(self._folder / MARKER))
        return "missing"

    def _open(self) -> None:
        description = read_description(self._folder)
        copy = self._folder / description.copy_name
        if not self._brings_model and self._model_identity != description.model:
            if not has_intact_copy(self._folder, description):
                raise DistillkitError(f"{copy} is missing or damaged; `distillkit index` copies the model again")
            self.model, self._model_identity = load_model(copy, self._device, self._trusted), description.model
        if description.space != self.model.spec.space:
            raise DistillkitError(
                f"the query model embeds into the space {self.model.spec.space}, and the index {self._folder} holds "
                f"the space {description.space}, so their scores would mean nothing"
            )
        if description.size is None and self._brings_model:  # format 1 does not say
            with suppress(DistillkitError):
                spec = load_model(copy).spec if copy.is_file() else ModelSpec.of_folder(copy)
                description.size = spec.preprocessing.size
        store = Store(self._folder, description)
        if self._opened:
            self._store.close()
        self._store: Store = store
        self._gallery: Any = None

    @contextmanager
    def _reading(self) -> Iterator[None]:
        with self._turn:
            self._follow()
            with self._store.transaction():
                yield

    def close(self) -> None:
        self._store.close()
        self._gallery = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        with self._reading():
            return self._store.count()

    def search(self, images: ImageLike | Iterable[ImageLike], k: int = 5) -> list[SearchResult]:
        """Find the nearest indexed images.

        Args:
            images: Files, folders, PIL images, or the bytes of image files.
            k: The most matches for a query.

        Returns:
            A result for each image, with its matches above any calibrated threshold, the best first.
        """
        given: list[Any] = one_or_many(images)
        queries = [
            query for one in given for query in (find_images(one) if isinstance(one, str | os.PathLike) else [one])
        ]
        results: list[Any] = [
            {"query": query if isinstance(query, str) else None, "status": "unreadable", "matches": []}
            for query in queries
        ]
        model = self._follow()
        vectors = model.embed_readable(queries, lambda row, error: results[row].update(reason=error.reason))
        readable = np.flatnonzero(readable_in(vectors))
        with self._reading():
            if self.model is model:
                threshold = self._threshold()
                caveats = self._caveats(threshold)
                for row, matches in zip(readable, self._checked_matches(vectors[readable], k)):
                    matches = [match for match in matches if not threshold or match["score"] > threshold["score"]]
                    results[row].update(status="match" if matches else "no_source", matches=matches, **caveats)
                return results
        return self.search(queries, k)  # another model's index has just replaced this one

    def _caveats(self, threshold: Threshold | None) -> dict[str, Any]:
        """What a reader of any result must know."""
        caveats: dict[str, Any] = {}
        if not threshold:
            caveats["no_threshold"] = "other_query_model" if self._store.get("thresholds") else "not_calibrated"
        elif threshold["stale"]:
            caveats["stale_threshold"] = True
        size, gallery = self.model.spec.preprocessing.size, self._store.description
        is_student = self.model.spec.distilled_at == size
        searches_its_student = gallery.distilled_at == gallery.size and size > (gallery.size or 0)
        if gallery.size not in (None, size) and not is_student and not searches_its_student:
            caveats["size_mismatch"] = {"query": size, "index": gallery.size}
        return caveats

    def search_embeddings(self, vectors: np.ndarray, k: int = 5) -> list[list[Match]]:
        """For each row of the (n, dim) `vectors`, the `k` best matches, whatever their score."""
        with self._reading():
            if self._store.description.space != self._first_space:
                raise DistillkitError(f"{self._folder} now holds the index of another space; open it again")
            return self._checked_matches(vectors, k)

    def _checked_matches(self, vectors: np.ndarray, k: int) -> list[list[Match]]:
        vectors = np.ascontiguousarray(vectors, np.float32)
        if vectors.ndim != 2 or vectors.shape[1] != self._store.dim or k < 1 or not np.isfinite(vectors).all():
            raise DistillkitError(f"search needs k >= 1 and finite vectors of shape (n, {self._store.dim})")
        return self._matches(vectors, k)

    def _matches(self, vectors: np.ndarray, k: int) -> list[list[Match]]:
        from distillkit.search.structure import StoredGallery  # faiss must load after torch

        if not (state := self._store.get("structure")):
            raise self._store.unfinished()
        if not len(vectors):
            return []
        if not self._gallery or self._gallery.file != state["file"]:  # it may have been updated since the last search
            self._gallery = StoredGallery(self._store)
        scores, ids = rank(vectors, self._gallery, k, self.model.background)
        found = np.unique(ids[ids != NO_MATCH]).tolist()
        paths = dict(zip(found, self._store.paths(found)))
        return [
            [{"path": paths[number], "score": score} for number, score in zip(*row) if number != NO_MATCH]
            for row in zip(ids.tolist(), scores.tolist())
        ]

    def threshold(self) -> Threshold | None:
        """The calibration for this query model. It is `stale` once images were added: more of them match by chance."""
        with self._reading():
            return self._threshold()

    def _threshold(self) -> Threshold | None:
        thresholds, last_id = self._store.get("thresholds"), self._store.last_id()
        if not thresholds:
            return None
        if self._model_identity not in thresholds:
            log.warning('the index is calibrated for another query model only, so no answer is "no source"')
            return None
        threshold = thresholds[self._model_identity]
        if stale := last_id > threshold["last_id"]:
            log.warning("the no-source threshold is stale, since the index has grown; run `distillkit calibrate` again")
        return threshold | {"stale": stale}

    def calibrate(self, images: PathLike | Iterable[PathLike], false_match_rate: float = 0.01) -> Threshold:
        """Set the score below which `search` answers `no_source`.

        Args:
            images: Files and folders of images that are like the queries, and have no source in the index.
            false_match_rate: The share of such images that, in expectation, still match.

        Returns:
            The threshold, which is stored for this query model.
        """
        if not 0 < false_match_rate < 1:
            raise DistillkitError(f"the false-match rate must lie between 0 and 1, not {false_match_rate}")
        paths, vectors = embed_files(model := self._follow(), find_images(images))
        passing = math.floor((len(paths) + 1) * false_match_rate + 1e-9)
        if passing < 1:
            needed = math.ceil(1 / false_match_rate - 1 - 1e-9)
            raise DistillkitError(f"a false-match rate of {false_match_rate} needs {needed} images, not {len(paths)}")
        with claim_folder(self._folder, MARKER, False, recognise_index), self._reading():
            if self.model is not model:
                raise DistillkitError(f"{self._folder} was replaced meanwhile; calibrate it again")
            digests = {entry.digest for _, entry in self._store.entries().values()}
            if indexed := [path for path in paths if file_digest(path) in digests]:
                raise DistillkitError(
                    f"calibration needs images with no source, but these are indexed: {some(indexed)}"
                )
            best = sorted(matches[0]["score"] for matches in self._matches(vectors, 1) if matches)
            if len(best) < passing:
                raise DistillkitError("the index is empty")
            threshold: Threshold = {"score": best[-passing], "false_match_rate": false_match_rate, "images": len(paths)}
            stored = {self._model_identity: {**threshold, "last_id": self._store.last_id()}}
            self._store.set("thresholds", (self._store.get("thresholds") or {}) | stored)
        return threshold

    def duplicates(self, threshold: float | None = None) -> list[list[str]]:
        """Groups of paths that are linked by scores above `threshold`, or the calibrated one; the largest first."""
        from scipy.cluster.hierarchy import DisjointSet

        if threshold is None:
            if not (calibrated := self.threshold()):
                raise DistillkitError(
                    "give a threshold (an exact copy scores about 1), or run `distillkit calibrate` first"
                )
            threshold = calibrated["score"]
        groups = DisjointSet()
        with self._reading(), progress("comparing", self._store.count()) as advance:
            for ids, vectors in self._store.chunks():
                for path, matches in zip(self._store.paths(ids), self._matches(vectors, DUPLICATE_NEIGHBOURS)):
                    for other in (m["path"] for m in matches if m["score"] > threshold and m["path"] != path):
                        groups.add(path)
                        groups.add(other)
                        groups.merge(path, other)
                advance(len(ids))
        return sorted(map(sorted, groups.subsets()), key=lambda group: (-len(group), group))
