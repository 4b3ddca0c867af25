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


class Candidate(TypedDict):
    """A teacher and a student that `pick` scored. Scores are on validation images."""

    name: str
    teacher: dict[str, Any]  # its keys in the recipe
    student: dict[str, Any]
    has_own_size: bool  # from the recipe's list, not from the budget
    gflops: float
    teacher_score: float  # before training
    screen_score: float
    latency_ms: NotRequired[float]  # of its export
    export_seconds: NotRequired[float]
    seconds_an_image: NotRequired[dict[str, float]]
    looks: NotRequired[dict[str, float]]  # the scores after each third of its trial
    trial_score: NotRequired[float]
    outcome: NotRequired[str]  # why it dropped out


class Skipped(TypedDict):
    teacher: dict[str, Any]
    student: dict[str, Any]
    reason: str


class Choice(TypedDict):
    format: int
    budget: dict[str, Any]  # `limit`, and `unit`: GFLOPs or ms
    metric: str
    winner: Candidate
    shortened_to: dict[str, int]  # each phase's steps, where the recipe's did not fit in the time
    candidates: list[Candidate]  # the best first
    skipped: list[Skipped]


class Picked(Choice):
    """What candidates.json holds, and the winner's metrics.json."""

    export: dict[str, Any]  # as `export` returns it
    metrics: Metrics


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
    verified: NotRequired[bool]
    region: NotRequired[list[list[float]]]  # the copy's four corners, as shares of the query's width and height
    source_region: NotRequired[list[list[float]]]  # the same four points in the source


class SearchResult(TypedDict):
    query: str | None  # None for an image that has no path
    status: Literal["match", "no_source", "unverified", "unreadable"]
    matches: list[Match]
    nearest: NotRequired[Match]  # where verification found no match
    reason: NotRequired[str]  # why the query, or the original of `nearest`, is unreadable
    unverified: NotRequired[list[str]]  # beside matches: further candidates whose originals are unreadable
    no_threshold: NotRequired[Literal["not_calibrated", "other_query_model"]]
    stale_threshold: NotRequired[bool]
    size_mismatch: NotRequired[dict[str, int]]


class Duplicate(TypedDict):
    path: str
    score: float  # of its best link within the group
    pixels: int  # this and the next are 0 for a file that cannot be read
    bytes: int


class DuplicateGroup(TypedDict):
    keep: str  # the suggested file
    files: list[Duplicate]


class Threshold(TypedDict):
    score: float
    false_match_rate: float
    images: int
    stale: NotRequired[bool]
