"""Which images make up a batch: a function of the seed and the batch's position alone."""

from functools import lru_cache

import numpy as np

from distillkit.errors import DistillkitError


class ImageSampler:
    """Goes through the images in a new order each time round."""

    def __init__(self, count: int, batch: int, seed: int) -> None:
        self.batch = batch
        self._count = count
        self._order = lru_cache(4)(lambda lap: np.random.default_rng([seed, lap]).permutation(count))

    def __call__(self, position: int) -> np.ndarray:
        # The batch is a stretch of an endless list: one shuffled lap after another.
        laps, places = np.divmod(np.arange(position * self.batch, (position + 1) * self.batch), self._count)
        return np.concatenate([self._order(int(lap))[places[laps == lap]] for lap in np.unique(laps)])


class ClassSampler:
    """Takes `per_class` images from each of several classes. A smaller class repeats its images."""

    def __init__(self, labels: np.ndarray, batch: int, per_class: int, smallest: int, seed: int) -> None:
        # Sorted by label, each class's images lie together, and the running counts say where to cut.
        members = np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])
        self._members = [images for images in members if len(images) >= smallest]
        if len(self._members) < 2:
            raise DistillkitError(f"training with labels needs two classes of at least {smallest} images each")
        self.batch, self._per_class, self._seed = batch, per_class, seed

    def __call__(self, position: int) -> np.ndarray:
        rng = np.random.default_rng([self._seed, position])
        wanted, available = -(-self.batch // self._per_class), len(self._members)
        classes = np.resize(rng.choice(available, min(wanted, available), replace=False), wanted)
        groups = [np.resize(rng.permutation(self._members[chosen]), self._per_class) for chosen in classes]
        return np.concatenate(groups)[: self.batch]
