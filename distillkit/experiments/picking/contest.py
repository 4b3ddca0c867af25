"""From a list of candidates to one: a screen in closed form, then brief runs of the promising ones."""

from collections.abc import Sequence

import optuna

from distillkit.console import log, silenced
from distillkit.errors import DistillkitError, Interrupted, first_line
from distillkit.experiments.folder import MODEL_FILES
from distillkit.experiments.picking import clock as estimates
from distillkit.experiments.picking.budget import Budget
from distillkit.experiments.picking.clock import Clock, Deadline
from distillkit.experiments.picking.progress import TRIALS, Progress
from distillkit.experiments.picking.recipes import Recipes
from distillkit.experiments.picking.sample import sampled
from distillkit.experiments.picking.screen import Screen
from distillkit.experiments.run import run_setup
from distillkit.experiments.setup import Setup, open_data
from distillkit.experiments.tune import Pruning
from distillkit.ledger import Ledger
from distillkit.recipe.schema import Options
from distillkit.report.tables import judged_score, percent
from distillkit.results import Candidate
from distillkit.training.checkpoint import CHECKPOINT

SCREENING_ENDS, TRIALS_END = 0.25, 0.5  # as shares of the time
OUT_OF_REACH = 0.1  # of promise, below the best
TRIAL_NOISE, CLEARLY_CHEAPER = 0.01, 0.8


def promise(candidate: Candidate) -> float:
    """Training closes about half of the gap to the teacher."""
    return (candidate["screen_score"] + max(candidate["screen_score"], candidate["teacher_score"])) / 2


def ranking(candidates: list[Candidate]) -> list[Candidate]:
    """The best first; of two that a trial cannot tell apart, the clearly cheaper one.

    Trials count only if the most promising candidate had its own, since it might have won that.
    """
    by_promise = sorted(candidates, key=lambda candidate: ("outcome" in candidate, -promise(candidate)))
    if not by_promise or "trial_score" not in by_promise[0]:
        return by_promise
    best, *others = ranked = sorted(by_promise, key=lambda candidate: -candidate.get("trial_score", -1))
    level = [other for other in others if other.get("trial_score", -1) >= best["trial_score"] - TRIAL_NOISE]
    first = next((other for other in level if _cost(other) <= CLEARLY_CHEAPER * _cost(best)), best)
    return [first, *(candidate for candidate in ranked if candidate is not first)]


def _cost(candidate: Candidate) -> float:
    return candidate.get("latency_ms", candidate["gflops"])


class Contest:
    def __init__(
        self, recipes: Recipes, budget: Budget, clock: Clock, progress: Progress, trusted: Sequence[str]
    ) -> None:
        self.recipes, self.budget, self.clock, self.progress, self.trusted = recipes, budget, clock, progress, trusted
        with silenced():
            self.data = sampled(open_data(recipes.on_validation({}, {})), recipes.plan.images)
        self._screen: Screen | None = None

    def screen_all(self) -> None:
        """In the recipe's order, for as long as there is time. A resume tries again what was skipped."""
        progress, failed = self.progress, dict[int, str]()
        progress.skipped = []
        for number, (teacher, student) in enumerate(self.recipes.pairs()):
            if number in progress.screened:
                continue
            if progress.candidates and self.clock.left(SCREENING_ENDS) < 0:
                progress.skip(teacher, student, "there was no time to screen it")
                continue
            try:
                if id(teacher) not in failed:
                    self._screen_of(teacher)
            except DistillkitError as error:
                log.warning("the teacher %s is left out: %s", teacher.get("backbone", "of the recipe"), error)
                failed[id(teacher)] = str(error)
            if id(teacher) in failed:
                progress.skip(teacher, student, failed[id(teacher)])
            elif self._screen_one(teacher, student):
                progress.screened.append(number)
                progress.save()

    def _screen_of(self, teacher: Options) -> Screen:
        if not self._screen or self._screen.entry != teacher:
            self._screen = None  # one teacher at a time is in memory
            self._screen = Screen(teacher, self.recipes.on_validation, self.data, self.trusted)
        return self._screen

    def _screen_one(self, teacher: Options, student: Options) -> bool:
        try:
            for candidate in list(self._screen_of(teacher).candidates(student, self.budget)):
                self.progress.candidates.append(candidate)
                log.info("%s without training: %s", percent(candidate["screen_score"]), candidate["name"])
        except DistillkitError as error:
            self.progress.skip(teacher, student, str(error))
            return False
        return True

    def try_promising(self) -> None:
        ranked, tried = sorted(self.progress.candidates, key=promise, reverse=True), 0
        pruner = optuna.pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=2)
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        study = optuna.create_study(direction="maximize", pruner=pruner)
        in_reach = sum(promise(candidate) >= promise(ranked[0]) - OUT_OF_REACH for candidate in ranked)
        for candidate in ranked[: max(2, in_reach)] if len(ranked) > 1 else ():
            if tried == self.recipes.plan.trials or self.clock.left(TRIALS_END) < 0:
                break
            if "trial_score" in candidate:  # from before a resume
                looks = {int(look): score for look, score in candidate["looks"].items()}
                study.add_trial(optuna.trial.create_trial(value=candidate["trial_score"], intermediate_values=looks))
            elif "looks" not in candidate and self.measure(candidate):
                self._try(candidate, study)
                self.progress.save()
                if not tried and "looks" not in candidate:  # no other trial would count
                    break
            tried += "looks" in candidate

    def measure(self, candidate: Candidate) -> bool:
        """False if it proves to be over the budget, or the same as another."""
        if "seconds_an_image" not in candidate and "outcome" not in candidate:
            measured = [other for other in self.progress.candidates if "seconds_an_image" in other]
            try:
                self._screen_of(candidate["teacher"]).measure(candidate, self.budget)
            except DistillkitError as error:
                candidate["outcome"] = first_line(error)
            if any(all(other[key] == candidate[key] for key in ("teacher", "student")) for other in measured):
                candidate["outcome"] = "it shrank to the size of another"
        return "outcome" not in candidate

    def _try(self, candidate: Candidate, study: optuna.Study) -> None:
        entries = candidate["teacher"], candidate["student"]
        whole, splits, pace = self.recipes.steps(*entries), self.data.splits, candidate["seconds_an_image"]
        steps = estimates.scaled(whole, self.recipes.plan.trial_steps / max(whole.values()))
        recipe = self.recipes.on_validation(*entries, steps)
        is_taught = any("looks" in other and other["teacher"] == entries[0] for other in self.progress.candidates)
        new_steps = steps | dict.fromkeys(recipe.teacher_phases if is_taught else (), 0)
        needed = estimates.training_seconds(pace, recipe, new_steps) + estimates.scoring_seconds(pace, splits)
        if needed > self.clock.left(TRIALS_END):
            return
        number, trial = self.progress.candidates.index(candidate), study.ask()
        folder = self.progress.ledger.folder / TRIALS / str(number)
        deadline = Deadline(self.clock.left(TRIALS_END), recipe.teacher_phases)
        watchers = [Pruning(trial, list(recipe.phases)[-1:]), deadline]
        try:
            with silenced():
                setup = Setup(recipe, self.trusted, data=self.data)
                metrics = run_setup(setup, folder, overwrite=True, share_teacher=True, watchers=watchers)
            if not any(phase.get("out_of_time") for phase in metrics["phases"].values()):  # or it would not compare
                candidate["trial_score"] = judged_score(metrics)
                study.tell(trial, candidate["trial_score"])
        except optuna.TrialPruned:
            candidate["outcome"] = "fell behind"
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        except Interrupted:
            raise
        except DistillkitError as error:
            log.warning("the trial of %s failed: %s", candidate["name"], error)
        looks = study.trials[trial.number].intermediate_values
        candidate["looks"] = {str(look): score for look, score in looks.items()}
        if "trial_score" in candidate:
            log.info("%s after a brief run: %s", percent(candidate["trial_score"]), candidate["name"])
        Ledger(folder).remove([CHECKPOINT, *MODEL_FILES])
