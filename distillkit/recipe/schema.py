"""What a recipe may say. Plugins check their own options."""

from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic import model_validator as validator

DEVICES = r"^(auto|cpu|cuda(:\d+)?)$"
DEMOS = ("demo", "demo-shop")
Role = Literal["teacher", "student"]
Options = dict[str, Any]
FilePath = Annotated[Path, Field(strict=False)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Data(Strict):
    layout: Literal["folders", "manifest", "copies", "cub", "cars196", "sop", "inshop", "demo", "demo-shop"] = "folders"
    root: FilePath | None = None
    dataset: str | dict[str, str] | None = None
    labelled: bool = True
    split_seed: int = 0
    test_fraction: Annotated[float, Field(gt=0, le=1)] = 0.3
    val_fraction: Annotated[float, Field(ge=0, lt=1)] | None = None
    val_below_classes: NonNegativeInt = 0
    val_by: Literal["classes", "images"] = "classes"
    watch: bool | Literal["images"] = False
    score_on: Literal["test", "val"] = "test"
    gallery_embeddings: FilePath | None = None
    generated_queries: Annotated[int, Field(ge=10)] = 1000

    @validator(mode="after")
    def _has_root(self) -> Self:
        if self.dataset and (self.root or self.layout not in ("folders", "copies")):
            raise ValueError("a dataset takes the place of data.root, and of any layout but copies")
        if self.root and self.layout in DEMOS:
            raise ValueError("the demo layout brings its own images; name another layout for data.root")
        if self.root is None and self.layout not in DEMOS and not self.dataset:
            raise ValueError("say where the images are, as in data.root=/path/to/photos")
        return self


class Network(Strict):
    backbone: str | None = None
    weights: FilePath | None = None
    pretrained: bool = True
    size: Annotated[int, Field(ge=16, le=4096)] | None = None
    pool: str | Options | None = None
    dim: PositiveInt | Literal["native"] | None = None
    normalize: bool | None = None

    @property
    def is_saved_model(self) -> bool:
        return self.weights is not None and not self.weights.is_file()

    @property
    def pool_entry(self) -> Options:
        return {"type": self.pool} if isinstance(self.pool, str) else self.pool or {}

    def _check_source(self) -> None:
        if isinstance(self.pool, dict) and "type" not in self.pool:
            raise ValueError("pool needs a type, as in pool: {type: gem}")
        if self.weights and not self.weights.exists():
            raise ValueError(f"the weights {self.weights} do not exist")
        if self.is_saved_model and (self.backbone or self.pool or self.dim):
            raise ValueError("a saved model has its own backbone, pool and dim; remove those keys")


class Teacher(Network):
    retrain: bool = False
    whiten_classes: bool = False

    @property
    def is_brought(self) -> bool:
        """Whether the user brought this model, whose space their gallery may depend on."""
        return self.weights is not None or ":" in (self.backbone or "")

    @validator(mode="after")
    def _has_source(self) -> Self:
        self._check_source()
        if not self.backbone and not self.is_saved_model:
            raise ValueError("give a backbone, or a saved model folder as weights")
        return self


class Student(Network):
    init: Literal["teacher"] | None = None
    zoom: Annotated[float, Field(ge=1, le=8)] | Literal["auto"] | None = None
    depth: Annotated[float, Field(gt=0, le=1)] = 1
    patch: Annotated[int, Field(ge=2, le=128)] | None = None
    whiten: PositiveInt | None = None
    whiten_stages: list[Literal[1, 2, 3]] = []
    whiten_pool: Literal["gem"] | None = None
    postprocess: dict[str, Options] = {}
    background: NonNegativeInt = 0

    @property
    def postprocessors(self) -> dict[str, Options]:
        """With the two that have keys of their own."""
        whiten = {"dim": self.whiten, "stages": self.whiten_stages, "pool": self.whiten_pool}
        first = {"whiten": whiten} if self.whiten else {}
        last = {"background": {"images": self.background}} if self.background else {}
        return first | self.postprocess | last

    @validator(mode="after")
    def _has_source(self) -> Self:
        self._check_source()
        if self.init and (self.backbone or self.weights):
            raise ValueError("`init: teacher` and a backbone or weights of its own are alternatives")
        if twice := [name for name in ("whiten", "background") if getattr(self, name) and name in self.postprocess]:
            raise ValueError(f"{twice[0]} is set twice, also under postprocess")
        if not self.whiten and (self.whiten_stages or self.whiten_pool):
            raise ValueError("whiten_stages and whiten_pool do nothing without whiten; set it, or remove them")
        if not self.backbone and not self.is_saved_model:
            if self.weights:
                raise ValueError("a weights file needs its backbone named")
            self.init = "teacher"
        return self


class ViewSettings(Strict):
    count: PositiveInt = 1
    coupled: bool = True
    steps: dict[str, Options] = {"crop": {}, "flip": {}}


class Phase(Strict):
    learn: Annotated[list[Role], Field(min_length=1)]
    losses: Annotated[dict[str, Options], Field(min_length=1)]
    views: ViewSettings = ViewSettings()
    batch: PositiveInt = 32
    per_class: PositiveInt | None = None
    min_class_images: PositiveInt = 2
    steps: PositiveInt | None = None
    epochs: PositiveInt | None = None
    epoch_images: PositiveInt | None = None
    optimizer: Literal["adamw", "muon"] = "adamw"
    freeze_stages: list[Literal[1, 2, 3, 4]] = []
    lr: PositiveFloat | Literal["auto"] = 1e-4
    lr_scale: PositiveFloat = 1
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.3
    weight_decay: NonNegativeFloat = 1e-6
    table_lr: NonNegativeFloat = 1.0
    reuse: PositiveInt = 1
    validations: NonNegativeInt = 0
    validate_by: Literal["score", "agreement"] = "score"
    callbacks: dict[str, Options] = {}

    @validator(mode="after")
    def _is_consistent(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("give either steps or epochs")
        if self.steps and self.epoch_images:
            raise ValueError("epoch_images goes with epochs, not with steps")
        if self.reuse > 1 and "teacher" in self.learn:
            raise ValueError("reuse needs a frozen teacher: a learning one's stored outputs would be out of date")
        if len(set(self.learn)) < len(self.learn):
            raise ValueError("learn names a network twice")
        return self


class Runtime(Strict):
    device: Annotated[str, Field(pattern=DEVICES)] = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    teacher_precision: Literal["auto", "int8", "float"] = "auto"
    compile: Literal["auto"] | bool = "auto"
    piece: PositiveInt | None = None
    workers: NonNegativeInt | None = None
    checkpoint_seconds: NonNegativeFloat = 300
    log_every: PositiveInt = 10
    log_to: list[Literal["tensorboard", "wandb", "mlflow"]] = []
    cache_gb: NonNegativeFloat = 20


class Range(Strict):
    low: float | None = None
    high: float | None = None
    log: bool = False
    integer: bool = False
    choices: Annotated[list[bool | int | float | str | None], Field(min_length=1)] | None = None

    @property
    def example(self) -> object:
        return self.choices[0] if self.choices else int(self.high or 0) if self.integer else self.high

    @validator(mode="after")
    def _is_one_kind(self) -> Self:
        if self.choices is None:
            if self.low is None or self.high is None or self.low >= self.high:
                raise ValueError("give low < high, or choices")
            if self.log and self.low <= 0:
                raise ValueError("a log range must start above 0")
        elif self.low is not None or self.high is not None:
            raise ValueError("choices and low/high are alternatives")
        return self


class Tune(Strict):
    trials: PositiveInt = 20
    ranges: Annotated[dict[str, Range], Field(min_length=1)]
    sum_to_one: list[str] = []  # ranges whose draws are scaled to add up to 1

    @validator(mode="after")
    def _sums_ranges(self) -> Self:
        if unknown := [key for key in self.sum_to_one if key not in self.ranges]:
            raise ValueError(f"sum_to_one names {unknown[0]}, which has no range")
        return self


class Pick(Strict):
    teachers: list[Options] = []  # each holds keys of `teacher`
    students: list[Options] = []
    images: Annotated[int, Field(ge=16)] = 384
    trials: NonNegativeInt = 4
    trial_steps: PositiveInt = 30


class Recipe(Strict):
    seed: int = 0
    data: Data
    teacher: Teacher | None = None
    student: Student | None = None
    phases: dict[str, Phase] = {}
    runtime: Runtime = Runtime()
    tune: Tune | None = None
    pick: Pick | None = None

    @validator(mode="after")
    def _networks_fit_phases(self) -> Self:
        if not self.teacher and (not self.student or self.student.init):
            raise ValueError("teacher: missing; only a student with its own backbone can do without one")
        if not self.teacher and self.student and isinstance(self.student.zoom, float):
            raise ValueError("student.zoom: it is measured against the teacher's view, and there is no teacher")
        if not self.teacher and self.data.gallery_embeddings:
            raise ValueError("data.gallery_embeddings: they stand for the teacher's, and there is no teacher")
        for name, phase in self.phases.items():
            for role in phase.learn:
                if getattr(self, role) is None:
                    raise ValueError(f"phases.{name}.learn: the recipe has no {role}")
            if self.teacher and "teacher" in phase.learn and self.teacher.is_brought and not self.teacher.retrain:
                raise ValueError(
                    f"phases.{name}.learn: training your own teacher changes its space, so galleries that it "
                    "embedded would no longer match; set teacher.retrain=true if you want that"
                )
        return self

    @property
    def teacher_phases(self) -> list[str]:
        """The leading phases that nothing about the student can change."""
        return list(takewhile(lambda name: self.phases[name].learn == ["teacher"], self.phases))

    def as_plain(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)
