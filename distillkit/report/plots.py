"""The reports' figures, as inline images."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from distillkit.console import printable
from distillkit.report.page import data_uri

MARKERS = "osD^vP*Xph"
Point = tuple[str, float, float, float]  # name, GFLOPs, score, spread
Curves = dict[str, tuple[Sequence[float], Sequence[float]]]


def _axes(**labels: str) -> Axes:
    axes = Figure((4.8, 3.2)).subplots()
    axes.set(**labels)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _finish(axes: Axes, handles: list[Any], names: Sequence[str]) -> str:
    labels = [printable(name) for name in names]
    axes.legend(handles, labels, loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2, frameon=False, fontsize=9)
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(file := io.BytesIO(), format="svg", bbox_inches="tight", metadata={"Date": None})
    return data_uri("svg+xml", file.getvalue())


# Users' names stay text: no mathematics between dollar signs, and the browser's fonts for any script.
as_text = rc_context({"text.parse_math": False, "svg.fonttype": "none"})


def _cost_axes(costs: Sequence[float], metric: str, unit: str = "GFLOPs") -> Axes:
    axes = _axes(xlabel=f"query {unit}", ylabel=f"{metric} (%)", xscale="log")
    axes.xaxis.set(
        major_locator=LogLocator(subs=(1, 2, 5)),
        major_formatter=StrMethodFormatter("{x:g}"),
        minor_formatter=NullFormatter(),
    )
    axes.set_xlim(min(costs) / 1.8, max(costs) * 1.8)
    return axes


@as_text
def numbered_scores(
    groups: Mapping[str, Sequence[tuple[int, float, float]]], metric: str, unit: str, budget: float | None
) -> str:
    """Each point is a number in a table, a cost and a score."""
    axes = _cost_axes(
        [cost for points in groups.values() for _, cost, _ in points] + ([budget] if budget else []), metric, unit
    )
    handles: list[Any] = []
    for marker, points in zip(MARKERS, groups.values()):
        handles.append(
            axes.scatter([point[1] for point in points], [100 * point[2] for point in points], 20, marker=marker)
        )
        for number, cost, score in points:
            axes.annotate(str(number), (cost, 100 * score), (4, -2), textcoords="offset points", fontsize=7)
    if budget:
        handles.append(axes.axvline(budget, color="grey", linestyle=":"))
    return _finish(axes, handles, [*groups, "the budget"][: len(handles)])


@as_text
def score_against_cost(points: Sequence[Point], metric: str) -> str:
    axes = _cost_axes([point[1] for point in points], metric)
    handles = [
        axes.errorbar(cost, 100 * score, 100 * spread or None, fmt=MARKERS[number % len(MARKERS)], capsize=3, ms=7)
        for number, (_, cost, score, spread) in enumerate(points)
    ]
    return _finish(axes, handles, [point[0] for point in points])


@as_text
def loss_curves(title: str, curves: Curves) -> str:
    axes = _axes(xlabel="step", ylabel="loss", title=printable(title))
    values = [value for _, ys in curves.values() for value in ys]
    if min(values) > 0 and max(values) > 30 * min(values):
        axes.set_yscale("log")
        axes.yaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())
    handles = [axes.plot(xs, ys, marker="." if len(xs) < 30 else "")[0] for xs, ys in curves.values()]
    return _finish(axes, handles, list(curves))
