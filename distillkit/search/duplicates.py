"""Groups of duplicates within an index. It holds the index only for moments, so searches and updates go on."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from distillkit.console import log, progress
from distillkit.data.images import stored_size
from distillkit.errors import UnreadableImage, some
from distillkit.results import Duplicate, DuplicateGroup
from distillkit.search.reader import IndexedImages
from distillkit.threads import map_ahead
from distillkit.verification.kinship import Link, link_between
from distillkit.verification.references import Candidate

NEIGHBOURS, AT_ONCE = 16, 64
PATIENCE, MOST_NEW_LINKS = 3, 3  # for one image in one round of verification
GO_ON_PER_GROUP = 2


@dataclass
class _Walk:
    """One image's way down its list of neighbours."""

    image: Candidate
    vector: np.ndarray
    length: int = NEIGHBOURS
    is_finished: bool = False


class Duplicates:
    """A group's members are passed over in each other's lists, and a list that runs out is fetched longer.

    So however many copies one version has, they cannot hide another.
    """

    def __init__(self, images: IndexedImages, threshold: float | None, verify: bool) -> None:
        self.images, self.threshold, self.verify = images, threshold, verify
        self.groups = DisjointSet()
        self.links: list[Link] = []
        self.unreadable: dict[str, str] = {}
        self._first_with: dict[str, Candidate] = {}  # by digest
        self._checked: set[Candidate] = set()
        self._refused: set[tuple[str, str]] = set()

    def find(self) -> list[DuplicateGroup]:
        with self.images.reader.reading() as store:
            count = store.count()
        going_on: list[_Walk] = []
        with progress("comparing", count) as advance:
            for walks in self._all_images():
                going_on += self._walk_all([walk for walk in walks if not self._is_repeat(walk.image)])
                advance(len(walks))
        while going_on := self._a_few_per_group(going_on):
            batches = (going_on[start : start + AT_ONCE] for start in range(0, len(going_on), AT_ONCE))
            going_on = [walk for batch in batches for walk in self._walk_all(batch)]
        self._join_holders()
        if self.unreadable:
            named = some([f"{path} ({reason})" for path, reason in sorted(self.unreadable.items())])
            log.warning("%d images cannot be read, so their copies may be missing: %s", len(self.unreadable), named)
        return self._describe()

    def _all_images(self) -> Iterator[list[_Walk]]:
        last = 0
        while True:
            with self.images.reader.reading(self.images.model) as store:
                ids = store.ids_after(last, AT_ONCE)
                files, vectors = store.files(ids), store.vectors(ids)
            if not ids:
                return
            last = ids[-1]
            yield [_Walk(Candidate(*file), vector) for file, vector in zip(files, vectors)]

    def _is_repeat(self, image: Candidate) -> bool:
        """Identical files need no proof, and one search serves them all."""
        if not self.verify or (first := self._first_with.setdefault(image.content, image)) is image:
            return False
        if not self._is_intact(first):
            self._first_with[image.content] = image
            return False
        if self._is_intact(image):
            self._add(Link(first.key, image.key, 1.0))
        return True

    def _is_intact(self, image: Candidate) -> bool:
        """Else a file that was overwritten since it was indexed could be taken for a copy, and be deleted."""
        if image not in self._checked:
            self._checked.add(image)
            with self._noting_unreadable():
                self.images.check(image)
        return image.key not in self.unreadable

    @contextmanager
    def _noting_unreadable(self) -> Iterator[None]:
        try:
            yield
        except UnreadableImage as error:
            self.unreadable[error.path] = error.reason

    def _a_few_per_group(self, walks: list[_Walk]) -> list[_Walk]:
        seen, kept = Counter[str](), []
        for walk in walks:
            seen[group := self._group(walk.image.key)] += 1
            if seen[group] <= GO_ON_PER_GROUP:
                kept.append(walk)
        return kept

    def _walk_all(self, walks: list[_Walk]) -> list[_Walk]:
        """Returns those that must go on. The groups stand still meanwhile, so threads cannot change the result."""
        if not walks:
            return []
        lists = self.images.nearest(np.stack([walk.vector for walk in walks]), max(walk.length for walk in walks))
        paths = {image.key for walk, found in zip(walks, lists) for image in (walk.image, *found)}
        walk_one = partial(self._walk, {path: self._group(path) for path in paths})
        for links, refused in list(map_ahead(walk_one, zip(walks, lists), None if self.verify else 0)):
            self._refused.update(refused)
            for link in links:
                self._add(link)
        return [walk for walk in walks if not walk.is_finished]

    def _walk(
        self, groups: dict[str, str], job: tuple[_Walk, list[Candidate]]
    ) -> tuple[list[Link], list[tuple[str, str]]]:
        walk, neighbours = job
        image, links, refused = walk.image, list[Link](), list[tuple[str, str]]()
        passed, contents = {groups[image.key]}, {image.content}
        for other in neighbours:
            if self.threshold is not None and not other.score > self.threshold:
                walk.is_finished = True
            if walk.is_finished or (self.verify and sum(not link.holder for link in links) == MOST_NEW_LINKS):
                return links, refused
            if groups[other.key] in passed or (self.verify and other.content in contents):
                continue
            link = self._link(image, other)
            if image.key in self.unreadable:
                walk.is_finished = True
                return links, refused
            if other.key in self.unreadable:
                continue
            contents.add(other.content)
            if link:
                links.append(link)
                passed.add(groups[other.key])
            else:
                refused.append(_pair(image, other))
                walk.is_finished = len(refused) == PATIENCE
        walk.is_finished |= len(neighbours) < walk.length
        walk.length *= 4
        return links, refused

    def _link(self, image: Candidate, other: Candidate) -> Link | None:
        if not self.verify:
            return Link(image.key, other.key, other.score)
        if _pair(image, other) in self._refused:
            return None
        with self._noting_unreadable():
            return link_between(image, other, self.images)
        return None

    def _group(self, path: str) -> str:
        self.groups.add(path)
        return str(self.groups[path])

    def _add(self, link: Link) -> None:
        self.links.append(link)
        if not link.holder:
            self._merge(link)

    def _merge(self, link: Link) -> None:
        self.groups.merge(self._group(link.first), self._group(link.second))

    def _join_holders(self) -> None:
        """A screenshot joins the picture that it shows. A collage would join strangers, so it joins none."""
        held: dict[str, dict[str, Link]] = defaultdict(dict)
        for link in self.links:
            if link.holder:
                shown = link.second if link.holder == link.first else link.first
                held[self._group(link.holder)][self._group(shown)] = link
        for holder, pictures in held.items():
            pictures.pop(holder, None)
            if len(pictures) == 1:
                self._merge(*pictures.values())

    def _describe(self) -> list[DuplicateGroup]:
        scores: dict[str, float] = {}
        links = [link for link in self.links if self._group(link.first) == self._group(link.second)]
        for link in links:
            for path in (link.first, link.second):
                scores[path] = max(link.score, scores.get(path, -np.inf))
        derived = {link.holder or link.crop for link in links}
        derived |= {link.second for link in links if link.score == 1 and link.first in derived}  # identical files
        groups: list[DuplicateGroup] = []
        several = (sorted(paths) for paths in self.groups.subsets() if len(paths) > 1)
        for paths in sorted(several, key=lambda paths: (-len(paths), paths)):
            files = [_duplicate(path, scores[path]) for path in paths]
            best = max(files, key=lambda f: (f["bytes"] > 0, f["path"] not in derived, f["pixels"], f["bytes"]))
            groups.append({"keep": best["path"], "files": files})
        return groups


def _pair(image: Candidate, other: Candidate) -> tuple[str, str]:
    return min(image.content, other.content), max(image.content, other.content)


def _duplicate(path: str, score: float) -> Duplicate:
    with suppress(UnreadableImage, OSError):
        width, height = stored_size(path)
        return {"path": path, "score": score, "pixels": width * height, "bytes": os.path.getsize(path)}
    return {"path": path, "score": score, "pixels": 0, "bytes": 0}
