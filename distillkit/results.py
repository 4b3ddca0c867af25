"""The types of what the public functions return. Each is a plain dict, like the JSON that the commands write."""

from typing import Any, Literal, NotRequired, TypedDict


class Cost(TypedDict):
    size: int
    parameters: int
    gflops: float
    latency_ms: float


class Metrics(TypedDict):
    """What metrics.json holds."""

    headline: str  # the metric that the run is judged by
    scored_on: Literal["test", "val"]
    retrieval: dict[str, dict[str, Any]]  # setting -> metric -> a fraction, or `top1_by_edit`'s dict of them
    cost: dict[str, Cost]
    data: dict[str, Any]  # counts of images and queries, and the unreadable files
    device: str
    scoring: int  # the version of the scoring rules
    agreement_with: NotRequired[str]  # without labels, the teacher that the scores are measured against
    phases: NotRequired[dict[str, dict[str, Any]]]  # from `run`


class Checked(TypedDict):
    data: dict[str, Any]
    networks: dict[str, str]
    steps: dict[str, int]


class Comparison(TypedDict):
    """What results.json holds."""

    metric: str | None
    scored_on: str | None
    winner: str | None  # the row that beats every other beyond the noise
    comparable: bool
    gap: dict[str, Any] | None
    rows: list[dict[str, Any]]


class Tuned(TypedDict):
    settings: dict[str, Any]
    validation_score: float
    recipe: str  # the path of best.yaml


class EmbeddedFiles(TypedDict):
    embedded: int
    unreadable: int
    space: str


class IndexChanges(TypedDict):
    entries: int
    added: int
    changed: int
    moved: int
    dropped: int
    unreadable: int
    unverified: int


class Match(TypedDict):
    path: str
    score: float


class SearchResult(TypedDict):
    query: str | None  # None for an image that has no path
    status: Literal["match", "no_source", "unreadable"]
    matches: list[Match]
    reason: NotRequired[str]  # why it is unreadable
    no_threshold: NotRequired[Literal["not_calibrated", "other_query_model"]]
    stale_threshold: NotRequired[bool]
    size_mismatch: NotRequired[dict[str, int]]


class Threshold(TypedDict):
    score: float
    false_match_rate: float
    images: int
    stale: NotRequired[bool]
