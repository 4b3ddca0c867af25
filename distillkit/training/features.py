"""Features of the unaugmented training images: for losses' set-up, and for starting projections."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from distillkit.losses.base import NetworkInfo
from distillkit.models.base import readable_in
from distillkit.models.encoder import Encoder
from distillkit.models.projection import least_squares, principal_components, within_class_whitening
from distillkit.models.torch_model import as_images
from distillkit.tasks.run_data import RunData

FOR_A_MAP, FOR_A_MEAN, FOR_A_COVARIANCE = 16, 256, 2048
CHUNK = 8192


def readable_rows(*arrays: np.ndarray) -> list[Tensor]:
    rows = readable_in(*arrays)
    return [torch.from_numpy(array[rows]) for array in arrays]


def start_projection(
    encoder: Encoder, data: RunData, aligned_to: Encoder | None = None, by_class: bool = False
) -> None:
    assert encoder.projection
    headless = encoder.headless()
    labels = data.splits.labels if by_class else None
    only_rotates = encoder.spec.dim >= headless.spec.dim and not aligned_to and labels is None
    count = FOR_A_MEAN if only_rotates else FOR_A_COVARIANCE
    features = data.embed_sample(headless, count)
    if aligned_to:
        inputs, targets = readable_rows(features, data.embed_sample(aligned_to, count))
        weight, bias = least_squares(inputs, targets)
    elif labels is not None:
        inputs, classes = readable_rows(features)[0], labels[data.sample(count)][readable_in(features)]
        whitening = within_class_whitening(inputs, torch.from_numpy(classes))
        weight, bias = principal_components(inputs.double() @ whitening, encoder.spec.dim)
        weight = weight @ whitening
    else:
        weight, bias = principal_components(readable_rows(features)[0], encoder.spec.dim)
    encoder.projection.load_state_dict({"weight": weight, "bias": bias})
    encoder.has_random_projection = False


def can_inherit_projection(student: Encoder, teacher: Encoder) -> bool:
    reads_stages = student.pooling.needs_stages or teacher.pooling.needs_stages
    has_layers = any(layer.changes_embeddings for layer in teacher.postprocess)
    return student.spec.dim == teacher.spec.dim and not reads_stages and not has_layers


@torch.no_grad()
def inherit_projection(student: Encoder, teacher: Encoder, data: RunData) -> None:
    """For a copy with a new pooling: the teacher's projection, after a linear map from the new pooling to the old.

    A fit to the training images alone would lose the directions that they lack, and make any new pooling look poor.
    So the map is fitted to their feature maps with the channels drawn anew, which vary in every direction.
    """
    assert student.projection
    rule, train = student.spec.preprocessing, data.splits.train
    images = [data.embedder.decoder.load(train[row], rule.decode_size) for row in data.sample(FOR_A_MAP)]
    features = student.features(as_images(np.stack(list(map(rule.pixels, images))), student.device))
    maps, axis = features.output, features.channel_axis
    new, old = [], []
    for _ in range(-(-2 * student.projection.in_features // len(maps))):
        channels = torch.randint(maps.shape[axis], (len(maps), maps.shape[axis])).to(maps.device)
        drawn = torch.stack([one.index_select(axis - 1, own) for one, own in zip(maps, channels)])
        old.append(teacher.pooling.read(replace(features, output=drawn)).cpu())
        new.append(student.pooling.read(replace(features, output=drawn)).cpu())
    weight = least_squares(torch.cat(new), torch.cat(old), ridge=0.01)[0].float().to(student.device)
    weight /= (F.normalize(student.pooling.read(features)) @ weight.T).norm(dim=1).mean()  # as the old features' length
    projection = teacher.projection
    student.projection.weight.copy_(projection.weight @ weight if projection else weight)
    student.projection.bias.copy_(projection.bias if projection else torch.tensor(0))
    student.has_random_projection = False


def network_info(encoder: Encoder, stages: bool, data: RunData) -> NetworkInfo:
    channels = encoder.stage_channels() if stages else ()

    def features() -> Iterator[tuple[Tensor, ...]]:
        """One pass gives the embeddings and the stages. An image that became unreadable has zeros."""
        train = data.splits.train
        for start in range(0, len(train), CHUNK):
            rows = torch.from_numpy(data.embedder(encoder, train[start : start + CHUNK], stages)).nan_to_num_()
            yield rows.split([encoder.spec.dim, *channels], dim=1)

    return NetworkInfo(encoder.spec.dim, channels, features)
