"""Any loss and miner of pytorch-metric-learning."""

from typing import Any

from torch import Tensor

from distillkit.errors import RecipeError, did_you_mean
from distillkit.losses.base import Context, LearnerLoss, Step
from distillkit.recipe.validation import check_options, construct, parameters_of


class MetricLearning(LearnerLoss):
    """A pytorch-metric-learning loss, and optionally a miner, by class name, on the learner's embeddings."""

    needs = ("labels",)

    def __init__(
        self,
        loss: str,
        options: dict[str, Any] | None = None,
        miner: str | None = None,
        miner_options: dict[str, Any] | None = None,
        **others: Any,
    ) -> None:
        from pytorch_metric_learning import losses, miners

        super().__init__(**others)
        self.kind, self.options = _find(losses, loss, "loss"), options or {}
        check_options(self.kind, self._sized(classes=2, dim=2), "options")
        self.miner = construct(_find(miners, miner, "miner"), miner_options or {}, "miner_options") if miner else None

    def _sized(self, classes: int, dim: int) -> dict[str, Any]:
        sizes = {"num_classes": classes, "embedding_size": dim}
        return {name: size for name, size in sizes.items() if name in parameters_of(self.kind)} | self.options

    def setup(self, context: Context) -> None:
        self.loss = construct(self.kind, self._sized(context.classes, self.own(context).dim), "options")

    def forward(self, step: Step) -> Tensor:
        embedding, labels = self.rows_and_labels(step)
        return self.loss(embedding, labels, self.miner(embedding, labels) if self.miner else None)


def _find(module: Any, name: str, key: str) -> Any:
    names = [known for known, value in vars(module).items() if isinstance(value, type)]
    if name not in names:
        raise RecipeError(f"{key}: pytorch-metric-learning has no {key} {name!r}{did_you_mean(name, names)}")
    return getattr(module, name)
