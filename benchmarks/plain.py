"""The loops that people write themselves: torchvision on PIL images, a DataLoader, and AdamW."""

from collections.abc import Callable
from itertools import islice
from time import perf_counter

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler
from torchvision import transforms
from torchvision.datasets import ImageFolder

from benchmarks.harness import Settings

NORMALISE = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


class Embedder(nn.Module):
    def __init__(self, backbone: str) -> None:
        super().__init__()
        self.backbone = timm.create_model(backbone, pretrained=True, num_classes=0, global_pool="")
        self.p = nn.Parameter(torch.tensor(3.0))
        self.projection = nn.Linear(self.backbone.num_features, 512)

    def forward(self, images: Tensor) -> Tensor:
        pooled = self.backbone(images).clamp(min=1e-6).pow(self.p).mean((2, 3)).pow(1 / self.p)
        return F.normalize(self.projection(F.normalize(pooled)))


def _views_per_second(
    settings: Settings,
    steps: int,
    batch: int,
    views: int,
    augment: list[Callable],
    learner: nn.Module,
    loss: Callable[[Tensor, Tensor], Tensor],
    bf16: bool,
) -> float:
    """The first step warms up and is not counted."""
    transform = transforms.Compose([*augment, transforms.ToTensor(), NORMALISE])
    images = ImageFolder(settings.photos, lambda image: torch.stack([transform(image) for _ in range(views)]))
    sampler = RandomSampler(images, replacement=True, num_samples=10**6)
    loader = DataLoader(images, batch, sampler=sampler, num_workers=16 * settings.on_gpu, pin_memory=settings.on_gpu)
    optimiser, clock = torch.optim.AdamW(learner.parameters(), 1e-4), []
    for pixels, labels in islice(loader, steps + 1):
        with torch.autocast(torch.device(settings.device).type, torch.bfloat16, enabled=bf16):
            total = loss(pixels.to(settings.device), labels.to(settings.device))
        optimiser.zero_grad()
        total.backward()
        optimiser.step()
        total.item()
        clock.append(perf_counter())
    return steps * batch * views / (clock[-1] - clock[0])


def aml(settings: Settings, steps: int, batch: int, backbone: str, large: int, small: int, tuned: bool) -> float:
    """`tuned` adds what a careful user would: bf16 autocast and channels-last."""
    layout = torch.channels_last if tuned else torch.contiguous_format
    teacher, student = (Embedder(backbone).to(settings.device, memory_format=layout).eval() for _ in range(2))
    pairs = ~torch.eye(8, dtype=torch.bool, device=settings.device)

    def loss(pixels: Tensor, _: Tensor) -> Tensor:
        share = torch.distributions.Beta(0.2, 0.2).sample((batch, 8, 1, 1, 1)).to(pixels.device)
        pixels = (share * pixels + (1 - share) * pixels.roll(-1, 0)).flatten(0, 1)
        with torch.no_grad():
            t = teacher(pixels).unflatten(0, (batch, 8))
        s = student(F.interpolate(pixels, small, mode="bilinear", antialias=True)).unflatten(0, (batch, 8))
        relational = sum((t @ t.mT - rows @ s.mT)[:, pairs].square().mean() for rows in (t, s))
        return (1 - (s * t).sum(-1)).square().mean() + 0.7 * relational

    augment = [
        transforms.RandomResizedCrop(large),
        transforms.RandomHorizontalFlip(),
        transforms.ColorJitter(0.4, 0.4, 0.4, 0.1),
    ]
    return _views_per_second(settings, steps, batch, 8, augment, student, loss, tuned or settings.on_gpu)


class MultiHead(nn.Module):
    def __init__(self, backbone: str, classes: int) -> None:
        super().__init__()
        self.backbone = timm.create_model(backbone, pretrained=True, features_only=True, out_indices=(1, 2, 3, 4))
        widths = zip(self.backbone.feature_info.channels(), (classes, classes, 256, classes))
        self.heads = nn.ModuleList(nn.Linear(*width) for width in widths)

    def forward(self, images: Tensor) -> list[Tensor]:
        return [head(F.normalize(stage.mean((2, 3)))) for head, stage in zip(self.heads, self.backbone(images))]


def multi_head(settings: Settings, steps: int, batch: int) -> float:
    both = nn.ModuleList(MultiHead(name, 1000) for name in ("resnet50.tv_in1k", "resnet18.tv_in1k"))
    both.to(settings.device).eval()

    def loss(pixels: Tensor, labels: Tensor) -> Tensor:
        (t, s), labels = (network(pixels.flatten(0, 1)) for network in both), labels.repeat_interleave(2) % 1000
        soft = sum(16 * F.cross_entropy(s[n] / 4, (t[n].detach() / 4).softmax(1)) for n in (0, 1))
        hard = sum(F.cross_entropy(logits, labels) for logits in (t[0], t[1], t[3], s[3]))
        return 0.2 * (soft + hard + (s[2] - t[2].detach()).norm(dim=1).mean())

    edits = [transforms.RandomRotation(25), transforms.ColorJitter(0.4, 0.4, 0.4, 0.1), transforms.GaussianBlur(9)]
    augment = [transforms.RandomResizedCrop(128), transforms.RandomHorizontalFlip(), transforms.RandomChoice(edits)]
    return _views_per_second(settings, steps, batch, 2, augment, both, loss, settings.on_gpu)
