"""What `pick` compared, and what it chose."""

from distillkit.report.plots import numbered_scores
from distillkit.report.tables import METRIC_TITLES, Table, percent
from distillkit.results import Candidate, Choice, Picked

STAGES = {"screen_score": "without training", "trial_score": "after a brief run"}


def choice_in_words(choice: Choice) -> str:
    winner, budget, candidates = choice["winner"], choice["budget"], choice["candidates"]
    stage = "trial_score" if "trial_score" in winner else "screen_score"
    cost = f"{winner['latency_ms']:.2g} ms" if "latency_ms" in winner else f"{winner['gflops']:.2f} GFLOPs"
    tried = sum("looks" in candidate for candidate in candidates)
    words = (
        f"Within {budget['limit']:g} {budget['unit']}, the choice is {winner['name']}: it costs {cost}, and has "
        f"{percent(_score(winner, stage))} {METRIC_TITLES[choice['metric']]} on validation images {STAGES[stage]} "
        f"({len(candidates)} screened, {tried} tried)."
    )
    if steps := choice["shortened_to"]:
        words += f" To fit the time, its phases have only {' and '.join(map(str, steps.values()))} steps."
    return words


def export_in_words(picked: Picked) -> str:
    facts, budget = picked["export"], picked["budget"]
    kind = f"int8, with a cosine of {facts['int8_cosine']:.3f} to fp32" if "int8_cosine" in facts else "fp32"
    is_over = budget["unit"] == "ms" and facts["latency_ms"] > budget["limit"]
    return f"student.onnx ({kind}) takes {facts['latency_ms']:.2f} ms{', which is over the budget' if is_over else ''}."


def _score(candidate: Candidate, stage: str) -> float | None:
    return candidate.get("trial_score") if stage == "trial_score" else candidate["screen_score"]


def candidates_table(choice: Choice) -> Table:
    rows = [
        [
            f"{number}. {candidate['name']}",
            f"{candidate['gflops']:.2f}",
            f"{candidate['latency_ms']:.2g}" if "latency_ms" in candidate else "",
            percent(candidate["teacher_score"]),
            *(percent(_score(candidate, stage)) for stage in STAGES),
            "chosen" if candidate == choice["winner"] else candidate.get("outcome", ""),
        ]
        for number, candidate in enumerate(choice["candidates"], 1)
    ]
    notes = [
        f"{METRIC_TITLES[choice['metric']]} in %, on a sample of validation images. The teacher's is before training."
    ]
    if skipped := choice["skipped"]:
        notes.append(f"candidates.json says why {len(skipped)} other pairs were left out.")
    header = ["candidate", "GFLOPs", "ms", "its teacher", *STAGES.values(), ""]
    return Table(header, rows, notes, [choice_in_words(choice)])


def candidate_plots(choice: Choice) -> list[str]:
    """Against FLOPs, which all have; and against time, for those whose exports were timed."""
    plots, budget = [], choice["budget"]
    for unit in ("GFLOPs", "ms"):
        groups: dict[str, list[tuple[int, float, float]]] = {}
        for stage, title in STAGES.items():
            for number, candidate in enumerate(choice["candidates"], 1):
                cost = candidate["gflops"] if unit == "GFLOPs" else candidate.get("latency_ms")
                if cost and (score := _score(candidate, stage)) is not None:
                    groups.setdefault(title, []).append((number, cost, score))
        if groups:
            limit = budget["limit"] if budget["unit"] == unit else None
            plots.append(numbered_scores(groups, METRIC_TITLES[choice["metric"]], unit, limit))
    return plots
