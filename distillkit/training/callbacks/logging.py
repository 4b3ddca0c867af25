"""Writing a phase's progress to the run's log and to the screen."""

from collections.abc import Callable

from distillkit.training.callbacks.base import Callback
from distillkit.training.loop import PhaseLoop


class Logging(Callback):
    """Writes a line for the first and the last step, every `log_every`, and wherever a callback logged something."""

    def __init__(self, write: Callable[[dict], None], advance: Callable[..., None]) -> None:
        self.write, self.advance, self.note = write, advance, ""

    def after_step(self, loop: PhaseLoop) -> None:
        if loop.step == 1 or loop.is_finished or loop.logged or loop.step % loop.compute.runtime.log_every == 0:
            terms, seconds = loop.terms, loop.seconds
            self.write({"phase": loop.name, "step": loop.step, **terms, **loop.logged, "seconds": round(seconds, 3)})
            self.note = f"loss {terms.get('loss', 0):.4g}, {loop.views / seconds:.0f} views/s"
        self.advance(1, self.note)
