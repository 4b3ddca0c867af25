"""Closed-form projections, fitted to pooled features. Each returns a linear layer's weight and bias."""

import torch
from torch import Tensor, nn

WHITENING_FLOOR = 0.2  # of the mean variance; few images say little about the quiet directions
WITHIN_CLASS_FLOOR = 3  # likewise, and other classes will vary in other directions


def _covariance(centred: Tensor, shrinkage: float) -> Tensor:
    covariance = centred.T @ centred / len(centred)
    return torch.lerp(covariance, covariance.diag().diag(), shrinkage)


def principal_components(features: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Keeps the backbone's geometry, which a random start loses.

    With fewer images than dimensions, the shrunk covariance fills the rest with the liveliest channels.
    """
    features = features.double()
    mean = features.mean(0)
    components = torch.linalg.eigh(_covariance(features - mean, 0.1)).eigenvectors.T.flip(0)[:dim]
    # A rotation changes no similarity, and gives every output the same scale, which suits Adam.
    rotation = nn.init.orthogonal_(torch.empty(dim, len(components), dtype=torch.float64))
    weight = rotation @ components
    return weight, -weight @ mean


def within_class_whitening(features: Tensor, labels: Tensor) -> Tensor:
    """A symmetric matrix that shrinks the directions in which images of one class differ (Hatch et al. 2006)."""
    features, classes = features.double(), labels.unique(return_inverse=True)[1]
    sums = torch.zeros(int(classes.max()) + 1, features.shape[1], dtype=torch.float64).index_add_(0, classes, features)
    deviations = features - (sums / classes.bincount()[:, None])[classes]
    variances, directions = torch.linalg.eigh(_covariance(deviations, 0))
    return (directions * (1 + variances / (WITHIN_CLASS_FLOOR * variances.mean() + 1e-12)).rsqrt()) @ directions.T


def least_squares(features: Tensor, targets: Tensor, ridge: float = 1) -> tuple[Tensor, Tensor]:
    """Ridge regression. `ridge` is in units of the features' mean variance."""
    features, targets = features.double(), targets.double()
    centred = features - features.mean(0)
    gram = centred.T @ centred
    penalty = ridge * (gram.diag().mean() + 1e-12) * torch.eye(len(gram))
    weight = torch.linalg.solve(gram + penalty, centred.T @ targets).T
    return weight, targets.mean(0) - weight @ features.mean(0)


def whitening(features: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    features = features.double()
    mean = features.mean(0)
    variances, directions = torch.linalg.eigh(_covariance(features - mean, 0))
    weight = (directions * (variances + WHITENING_FLOOR * variances.mean() + 1e-12).rsqrt()).T.flip(0)[:dim]
    return weight, -weight @ mean
