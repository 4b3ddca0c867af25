"""The faiss structure that proposes candidates. Their final scores come from the exact vectors."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np

from distillkit.errors import DistillkitError, first_line
from distillkit.evaluation.neighbours import import_faiss
from distillkit.files import file_checksum
from distillkit.ledger import Ledger
from distillkit.search.store import Store

faiss = import_faiss()

EXACT_UP_TO = 50_000
TRAINING_PER_LIST, MIN_TRAINING = 32, 16_384
MIN_PROBES, WANTED_RECALL, RECALL_QUERIES = 16, 0.97, 512
SCANS_AT_ONCE = 16  # faiss's fast scan takes megabytes for each query
LISTS_OVER_THREADS = 15  # the fast scan that shares out one query's lists; faiss's own choice shares out queries


def _is_exact(index: Any) -> bool:
    return isinstance(index, faiss.IndexIDMap) and isinstance(faiss.downcast_index(index.index), faiss.IndexFlat)


class StoredGallery:
    """An index as `rank` searches it."""

    def __init__(self, store: Store) -> None:
        self.unit, self.vectors = store.description.normalize, store.vectors
        self.file = store.get("structure")["file"]
        self._index = read_structure(store, mapped=True)

    def candidates(self, queries: np.ndarray, k: int) -> np.ndarray:
        return find_candidates(self._index, queries, k)


def find_candidates(index: Any, queries: np.ndarray, k: int) -> np.ndarray:
    """Ids, with -1 filling a short row."""
    import_faiss()  # for this thread
    if isinstance(index, faiss.IndexIVFFastScan):
        index.implem = LISTS_OVER_THREADS if len(queries) == 1 else 0
    # More than the k wanted: compressed codes order them only roughly, and imported vectors are only nearly unit.
    count = max(1, min(2 * k + (5 if _is_exact(index) else 50), index.ntotal))
    at_once = len(queries) if _is_exact(index) else SCANS_AT_ONCE  # many exact queries make one matrix product
    parts = np.split(queries, range(at_once, len(queries), at_once))
    return np.concatenate([index.search(part, count)[1] for part in parts])


def _choices(factory: str, dim: int, count: int) -> list[str]:
    """Factory strings to try, the fastest first."""
    if factory != "auto":
        return [factory if factory.startswith("IDMap") else f"IDMap,{factory}"]
    if count <= EXACT_UP_TO:
        return ["IDMap,Flat"]
    codes = ["SQ8"] if dim % 2 else [f"PQ{dim // 2}x4fs", "SQ8"]  # 2 bits a dimension, or 8
    return [f"IVF{2 * math.isqrt(count)},{code}" for code in codes]


def check_factory(factory: str, dim: int) -> None:
    try:
        faiss.index_factory(dim, _choices(factory, dim, 0)[0])
    except RuntimeError as error:
        raise DistillkitError(f"faiss does not accept the factory string {factory!r} for dimension {dim}") from error


def read_structure(store: Store, mapped: bool) -> Any:
    state = store.get("structure")
    path = store.folder / state["file"]
    with suppress(RuntimeError, OSError, ValueError, MemoryError):
        if "checksum" not in state or file_checksum(path) == state["checksum"]:
            return _map(path) if mapped else _read(path)
    raise DistillkitError(f"{path} is missing or damaged; `distillkit index` rebuilds it")


def _map(path: Path) -> Any:
    """Python opens the file, here and in `_read`, since faiss takes only paths that are UTF-8."""
    data = np.memmap(path, np.uint8, "r")
    index = faiss.read_index(faiss.ZeroCopyIOReader(faiss.swig_ptr(data), data.size))
    index.referenced_objects = [data]
    return index


def _read(path: Path) -> Any:
    with path.open("rb") as file:
        return faiss.read_index(faiss.PyCallbackIOReader(file.read))


def update_structure(store: Store, ledger: Ledger, factory: str | None, dropped: list[int], added_after: int) -> str:
    """Within the store's transaction, write the structure for its present entries. Returns the file's name."""
    import_faiss()  # for this thread
    old, count = store.get("structure"), store.count()
    factory = factory or (old["factory"] if old else "auto")
    index: Any = None
    if old and "checksum" in old and _can_extend(old, factory, count, bool(dropped)):
        with suppress(DistillkitError):  # a damaged file is built again, like one that has no checksum to tell
            index = read_structure(store, mapped=False)
    if index is None:
        built_for = count
        for choice in _choices(factory, store.dim, count):
            index, recall = _build(store, choice, count)
            if recall >= WANTED_RECALL:
                break
    elif not dropped and added_after == store.last_id():
        return old["file"]
    else:
        built_for = old["built_for"]
        if dropped:
            index.remove_ids(np.array(dropped, np.int64))
        for ids, vectors in store.chunks(added_after):
            index.add_with_ids(vectors, ids)
    name = f"neighbours-{uuid4().hex[:12]}.faiss"
    with ledger.writing(name) as scratch, scratch.open("wb") as file:
        faiss.write_index(index, faiss.PyCallbackIOWriter(file.write))
    state = {"file": name, "factory": factory, "built_for": built_for, "checksum": file_checksum(store.folder / name)}
    store.set("structure", state)
    return name


def _can_extend(old: dict[str, Any], factory: str, count: int, drops: bool) -> bool:
    if factory != old["factory"] or count > 2 * old["built_for"]:  # centroids suit the data that they were fitted to
        return False
    if factory != "auto":
        return not drops  # not every kind of structure can remove entries
    return (count <= EXACT_UP_TO) == (old["built_for"] <= EXACT_UP_TO)


def _build(store: Store, factory: str, count: int) -> tuple[Any, float]:
    """The structure, and the share of a sample's exact neighbours that it finds."""
    index = faiss.index_factory(store.dim, factory)
    lists = faiss.try_extract_index_ivf(index)
    ids = np.random.default_rng(0).permutation(store.ids())
    if not index.is_trained:
        if lists:
            lists.cp.min_points_per_centroid = 1  # silences advice that the recall measured below makes moot
        wanted = max(MIN_TRAINING, TRAINING_PER_LIST * (lists.nlist if lists else 0))
        try:
            index.train(store.vectors(np.sort(ids[:wanted])))
        except RuntimeError as error:
            reason = first_line(error).rpartition("failed: ")[2]
            raise DistillkitError(f"faiss cannot train {factory!r} on {count} images: {reason}") from error
    queries = store.vectors(ids[-RECALL_QUERIES:])
    exact = faiss.ResultHeap(len(queries), 11)
    for chunk_ids, vectors in store.chunks():
        index.add_with_ids(vectors, chunk_ids)
        if lists:
            distances, places = faiss.knn(queries, vectors, min(11, len(vectors)))
            exact.add_result(distances, chunk_ids[places])
    exact.finalize()
    return index, _choose_probes(index, lists, queries, exact.I[:, 1:]) if lists else 1.0


def _choose_probes(index: Any, lists: Any, queries: np.ndarray, wanted: np.ndarray) -> float:
    """Look into as few lists as find the exact neighbours of some of the gallery's own vectors."""
    lists.nprobe, previous = min(MIN_PROBES, lists.nlist), 0.0
    while True:
        recall = (find_candidates(index, queries, 10)[:, :, None] == wanted[:, None]).any(1).mean()
        if recall >= WANTED_RECALL or recall <= previous:  # what more lists do not find, compression lost
            return recall
        lists.nprobe, previous = min(lists.nprobe * 3 // 2, lists.nlist), recall
