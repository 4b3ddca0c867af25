"""The few images on which candidates are fitted and compared. None is a test image."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from distillkit.data.items import Item, fingerprint
from distillkit.evaluation.embedder import Embedder
from distillkit.models.encoder import Encoder
from distillkit.tasks.run_data import RunData
from distillkit.tasks.validation import shuffled

MIN_OF_A_CLASS = 4


def sampled(data: RunData, most: int) -> RunData:
    """With about `most` training images, and as many to score on."""
    splits, task = data.splits, data.task
    train, scored = (_some_of(items, most, task.has_labels) for items in (splits.train, splits.test.items))
    task.check(holdout := task.by_role(scored))
    fingerprints = splits.fingerprints | {"train": fingerprint(train), "test": fingerprint(holdout.items)}
    fewer = replace(splits, train=train, test=holdout, fingerprints=fingerprints)
    return RunData(data.settings, fewer, data.compute, _SharedBackbone)


def _some_of(items: list[Item], most: int, by_class: bool) -> list[Item]:
    """Equally many of each class, of as many classes as that allows."""
    if len(items) <= most:
        return items
    classes = defaultdict(list)
    for item in sorted(items, key=lambda item: item.digest):
        classes[item.label if by_class else None].append(item)
    each, chosen = max(MIN_OF_A_CLASS, most // len(classes)), list[Item]()
    for label in shuffled(classes, "sample"):
        roles = sorted({item.role or "" for item in classes[label]})
        for role in roles if len(chosen) < most else ():
            chosen += [item for item in classes[label] if (item.role or "") == role][: each // len(roles)]
    return chosen


class _SharedBackbone(Embedder):
    """Caches the pooled features, so that another projection costs no pass through the backbone."""

    @torch.no_grad()
    def __call__(self, encoder: Encoder, items: Sequence[Item], stages: bool = False) -> np.ndarray:
        if stages or not encoder.projection or encoder.postprocess:
            return super().__call__(encoder, items, stages)
        features = torch.from_numpy(super().__call__(encoder.headless(), items)).to(encoder.device)
        return encoder.finish(encoder.projection(features)).embedding.cpu().numpy()
