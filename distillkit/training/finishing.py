"""What is fitted to a trained student: whitening, and the background for score normalisation."""

from collections.abc import Sequence

import torch
from torch import Tensor

from distillkit.files import seed_from
from distillkit.models.encoder import Encoder
from distillkit.models.projection import set_projection, whitening
from distillkit.models.torch_model import frozen_copy
from distillkit.recipe.schema import Student
from distillkit.training.batches import Batches
from distillkit.training.features import readable_rows, sample_of
from distillkit.training.resources import Resources

WHITENING_IMAGES, VIEWS, IMAGES_AT_ONCE = 4096, 4, 8


def finish_students(students: Sequence[Encoder], settings: Student, zoom: float, resources: Resources) -> None:
    """Both come from training images alone. The students must frame images alike, since they share their views."""
    if settings.whiten:
        for student in students:
            if settings.whiten_pool:
                student.pool_all_by_gem()
            student.describe(extra_stages=tuple(sorted(set(settings.whiten_stages))))
        poolers = [student.unprojected() for student in students]
        items = sample_of(resources.dataset.train, WHITENING_IMAGES)
        for student, pooler, edited in zip(students, poolers, _edited(poolers, len(items), zoom, resources)):
            _whiten(student, settings.whiten, readable_rows(resources.embedder(pooler, items))[0], edited)
    for student in students if settings.background else ():
        embeddings = resources.embedder(student, sample_of(resources.dataset.train, settings.background))
        student.background = readable_rows(embeddings)[0].half()


def _whiten(student: Encoder, dim: int, originals: Tensor, edited: list[Tensor]) -> None:
    stages = student.spec.extra_stages
    channels = student.stage_channels() if stages else ()
    widths = [channels[stage - 1] for stage in stages]
    # Shallow stages vary far less than the last, and would be lost beside it.
    parts = originals.split([*widths, originals.shape[1] - sum(widths)], 1)
    scales = torch.cat([(part.var(0, correction=0).sum() + 1e-12).rsqrt().expand(part.shape[1]) for part in parts])
    weight, bias = whitening(torch.cat([originals, *edited]) * scales, dim)
    set_projection(student, weight * scales, bias)


@torch.no_grad()
def _edited(poolers: list[Encoder], images: int, zoom: float, resources: Resources) -> list[list[Tensor]]:
    """Each one's features of views like the last phase's. Whitening then plays down what edits change."""
    features: list[list[Tensor]] = [[] for _ in poolers]
    if not (phases := list(resources.recipe.phases.values())):
        return features
    seed, preprocessing = seed_from(resources.recipe.seed, "whitening"), poolers[0].spec.preprocessing
    batches = Batches(phases[-1], resources, seed, False, round(preprocessing.size * zoom))
    frozen = [frozen_copy(pooler) for pooler in poolers]
    for position in range(-(-images // IMAGES_AT_ONCE)):
        pixels = batches.sample(IMAGES_AT_ONCE, VIEWS, preprocessing, position, zoom).to(resources.device)
        with resources.autocast():
            for network, rows in zip(frozen, features):
                rows.append(network(pixels).embedding.cpu())
    return features
