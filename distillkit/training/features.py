"""Features of the unaugmented training images: for losses' set-up, and for starting projections."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from distillkit.losses.base import NetworkInfo
from distillkit.models.base import readable_in
from distillkit.models.encoder import Encoder
from distillkit.models.projection import least_squares, principal_components
from distillkit.tasks.run_data import RunData

FOR_A_MEAN, FOR_A_COVARIANCE = 256, 2048
CHUNK = 8192


def readable_rows(*arrays: np.ndarray) -> list[Tensor]:
    rows = readable_in(*arrays)
    return [torch.from_numpy(array[rows]) for array in arrays]


def start_projection(encoder: Encoder, data: RunData, aligned_to: Encoder | None = None) -> None:
    assert encoder.projection
    headless = encoder.headless()
    only_rotates = encoder.spec.dim >= headless.spec.dim and not aligned_to
    count = FOR_A_MEAN if only_rotates else FOR_A_COVARIANCE
    features = data.embed_sample(headless, count)
    if aligned_to:
        weight, bias = least_squares(*readable_rows(features, data.embed_sample(aligned_to, count)))
    else:
        weight, bias = principal_components(readable_rows(features)[0], encoder.spec.dim)
    encoder.projection.load_state_dict({"weight": weight, "bias": bias})
    encoder.has_random_projection = False


def network_info(encoder: Encoder, stages: bool, data: RunData) -> NetworkInfo:
    channels = encoder.stage_channels() if stages else ()

    def features() -> Iterator[tuple[Tensor, ...]]:
        """One pass gives the embeddings and the stages. An image that became unreadable has zeros."""
        train = data.splits.train
        for start in range(0, len(train), CHUNK):
            rows = torch.from_numpy(data.embedder(encoder, train[start : start + CHUNK], stages)).nan_to_num_()
            yield rows.split([encoder.spec.dim, *channels], dim=1)

    return NetworkInfo(encoder.spec.dim, channels, features)
