"""Reading an index while other processes update or replace it."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from distillkit.data.inspection import stamp_of
from distillkit.errors import DistillkitError
from distillkit.evaluation.ranking import NO_MATCH, rank
from distillkit.files import PathLike
from distillkit.models.base import Model
from distillkit.models.loading import load_model
from distillkit.models.spec import ModelSpec
from distillkit.recipe.plugins import Trusted, trusted_places
from distillkit.search.layout import MARKER, has_intact_copy, model_identity, read_description
from distillkit.search.store import Store
from distillkit.verification.references import Candidate, References


class Replaced(DistillkitError):
    """Another model's index has taken the place of the one that some work began on."""


class Reader:
    def __init__(self, path: PathLike, model: PathLike | None, device: str, trust_code: Trusted) -> None:
        self.folder, self._device, self._trusted = Path(path).absolute(), device, trusted_places(trust_code)
        self._brings_model, self.model_identity = bool(model), ""
        if model:
            read_description(self.folder)  # a wrong path is then reported before torch is loaded
            self.model = load_model(model, device, self._trusted)
            self.model_identity = model_identity(Path(model))
        self._turn, self._is_reading = threading.RLock(), False
        self._opened = ""  # the stamp of index.json
        self.follow()

    def follow(self) -> Model:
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
            return stamp_of(os.stat(self.folder / MARKER))
        return "missing"

    def _open(self) -> None:
        description = read_description(self.folder)
        copy = self.folder / description.copy_name
        if not self._brings_model and self.model_identity != description.model:
            if not has_intact_copy(self.folder, description):
                raise DistillkitError(f"{copy} is missing or damaged; `distillkit index` copies the model again")
            self.model, self.model_identity = load_model(copy, self._device, self._trusted), description.model
        if description.space != self.model.spec.space:
            raise DistillkitError(
                f"the query model embeds into the space {self.model.spec.space}, and the index {self.folder} holds "
                f"the space {description.space}, so their scores would mean nothing"
            )
        if description.size is None and self._brings_model:  # format 1 does not say
            with suppress(DistillkitError):
                spec = load_model(copy).spec if copy.is_file() else ModelSpec.of_folder(copy)
                description.size = spec.preprocessing.size
        store = Store(self.folder, description)
        if self._opened:
            self.store.close()
        self.store: Store = store
        self.gallery: Any = None

    @contextmanager
    def reading(self, model: Model | None = None) -> Iterator[Store]:
        """Others wait meanwhile, so keep it short. `model` is the one that the caller has embedded with."""
        with self._turn:
            if self._is_reading:  # this thread is, since it has the turn
                yield self.store
                return
            if model not in (self.follow(), None):
                raise Replaced(f"{self.folder} was replaced meanwhile; try again")
            self._is_reading = True
            try:
                with self.store.transaction():
                    yield self.store
            finally:
                self._is_reading = False

    def close(self) -> None:
        with self._turn:
            self.store.close()
            self.gallery = None

    def nearest(self, vectors: np.ndarray, k: int, model: Model | None = None) -> list[list[Candidate]]:
        from distillkit.search.structure import StoredGallery  # faiss must load after torch

        with self.reading(model) as store:
            vectors = np.ascontiguousarray(vectors, np.float32)
            if vectors.ndim != 2 or vectors.shape[1] != store.dim or k < 1 or not np.isfinite(vectors).all():
                raise DistillkitError(f"search needs k >= 1 and finite vectors of shape (n, {store.dim})")
            if not (state := store.get("structure")):
                raise store.unfinished()
            if not len(vectors):
                return []
            if not self.gallery or self.gallery.file != state["file"]:  # it may have been updated since the last search
                self.gallery = StoredGallery(store)
            scores, ids = rank(vectors, self.gallery, k, self.model.background)
            found = np.unique(ids[ids != NO_MATCH]).tolist()
            files = dict(zip(found, store.files(found)))
        return [
            [Candidate(*files[number], score) for number, score in zip(*row) if number != NO_MATCH]
            for row in zip(ids.tolist(), scores.tolist())
        ]


class IndexedImages(References):
    def __init__(self, reader: Reader, model: Model) -> None:
        super().__init__()
        self.reader, self.model = reader, model

    def nearest(self, vectors: np.ndarray, k: int) -> list[list[Candidate]]:
        return self.reader.nearest(vectors, k, self.model)

    def with_digest(self, digest: str) -> list[Candidate]:
        with self.reader.reading() as store:
            return [Candidate(path, digest) for path in store.paths_with(digest)]

    def stored_features(self, digest: str) -> bytes | None:
        with self.reader.reading() as store:
            return store.features(digest)
