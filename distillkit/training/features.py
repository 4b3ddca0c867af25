"""Features of the unaugmented training images: for losses' set-up, and for starting projections."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from distillkit.data.items import Item
from distillkit.losses.base import NetworkInfo
from distillkit.models.base import readable_in
from distillkit.models.encoder import Encoder
from distillkit.models.projection import least_squares, principal_components, set_projection
from distillkit.training.resources import Resources

FOR_A_MEAN, FOR_A_COVARIANCE = 256, 2048
CHUNK = 8192


def sample_of(items: list[Item], count: int) -> list[Item]:
    """Digests are as good as random, and do not depend on the seed, so all seeds share the embeddings."""
    return items if len(items) <= count else sorted(items, key=lambda item: item.digest)[:count]


def readable_rows(*arrays: np.ndarray) -> list[Tensor]:
    rows = readable_in(*arrays)
    return [torch.from_numpy(array[rows]) for array in arrays]


def start_projection(encoder: Encoder, resources: Resources, aligned_to: Encoder | None = None) -> None:
    if encoder.spec.space:
        return
    only_rotates = encoder.spec.dim >= encoder.pooled_dim() and not aligned_to
    items = sample_of(resources.dataset.train, FOR_A_MEAN if only_rotates else FOR_A_COVARIANCE)
    features = resources.embedder(encoder.unprojected(), items)
    if aligned_to:
        set_projection(encoder, *least_squares(*readable_rows(features, resources.embedder(aligned_to, items))))
    else:
        set_projection(encoder, *principal_components(readable_rows(features)[0], encoder.spec.dim))


def network_info(encoder: Encoder, stages: bool, resources: Resources) -> NetworkInfo:
    channels = encoder.stage_channels() if stages else ()

    def features() -> Iterator[tuple[Tensor, ...]]:
        """One pass gives the embeddings and the stages. An image that became unreadable has zeros."""
        train = resources.dataset.train
        for start in range(0, len(train), CHUNK):
            rows = torch.from_numpy(resources.embedder(encoder, train[start : start + CHUNK], stages)).nan_to_num_()
            yield rows.split([encoder.spec.dim, *channels], dim=1)

    return NetworkInfo(encoder.spec.dim, channels, features)
