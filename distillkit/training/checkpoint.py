"""A run's state between two steps."""

import io
import signal
import threading
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from pickle import UnpicklingError
from typing import IO, Any

import torch
import torch.distributed as dist

from distillkit.errors import DistillkitError
from distillkit.ledger import Ledger
from distillkit.models.encoder import Encoder
from distillkit.models.migration import upgrade_weights, with_zoom
from distillkit.models.saved import restore_encoder, tensors_of
from distillkit.models.spec import ModelSpec

CHECKPOINT = "checkpoint.pt"


@dataclass
class RunState:
    networks: dict[str, Encoder] = field(default_factory=dict)  # teacher, student, and the student `untrained`
    phases: dict[str, dict[str, Any]] = field(default_factory=dict)  # the finished ones' statistics
    log: list[dict[str, Any]] = field(default_factory=list)
    current: dict[str, Any] | None = None  # the unfinished phase's loop and clock
    unreadable: dict[str, str] = field(default_factory=dict)

    def write(self, file: IO[bytes]) -> None:
        networks = {role: (net.spec.to_json(), tensors_of(net)) for role, net in self.networks.items()}
        try:
            torch.save(vars(self) | {"networks": networks}, file)
        except RuntimeError as error:  # closing the archive fails too, and hides why the write did
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None

    def save(self, ledger: Ledger) -> None:
        with ledger.writing(CHECKPOINT) as scratch, scratch.open("wb") as file:
            self.write(file)

    @classmethod
    def load(cls, source: Path | io.BytesIO, device: torch.device, trusted: Sequence[str], zoomed: bool) -> "RunState":
        """`zoomed` says whether the recipe sets the student's zoom."""
        stored = read_checkpoint(source)
        networks = {
            role: restore_encoder(ModelSpec.parse(spec, source), tensors, source, trusted).place(device)
            for role, (spec, tensors) in stored["networks"].items()
        }
        stored["networks"] = networks
        state = cls(**stored)
        _upgrade(state, zoomed)
        return state


def _upgrade(state: RunState, zoomed: bool) -> None:
    """Before run format 3, the loop itself kept the best weights, and the zoom was only a narrower crop."""
    teacher = state.networks["teacher"].spec if "teacher" in state.networks else None
    if student := state.networks.get("student"):
        student.spec = with_zoom(student.spec, teacher, is_its_teacher=zoomed)
    if not state.current or "best" not in (loop := state.current["loop"]):
        return
    best = loop.pop("best")
    crops, best["framings"] = best.pop("crops", {}), {}
    for role, weights in best.get("weights", {}).items():
        spec = state.networks[role].spec
        best["weights"][role] = state.networks[role].state_dict() | upgrade_weights(spec, weights)[1]
        if crop := crops.get(role):
            zoom = spec.preprocessing.zoom * (spec.preprocessing.crop_fraction or crop) / crop
            best["framings"][role] = {"crop_fraction": crop, "zoom": max(1.0, zoom)}
    loop["callbacks"] = {"keep_best": best} if "score" in best else {}


def check_storable(value: Any, what: str) -> None:
    """Loading runs no code, so any other type would make the checkpoint unreadable."""
    if type(value) in (dict, OrderedDict, list, tuple):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            check_storable(item, what)
    elif type(value) not in (bool, int, float, str, type(None), torch.Tensor, torch.nn.Parameter):
        kind = f"{type(value).__module__}.{type(value).__name__}"
        raise DistillkitError(f"{what} holds a {kind}; a checkpoint takes tensors, numbers, text, lists and dicts")


def is_intact(source: Path | io.BytesIO) -> bool:
    """A checkpoint is a zip file. torch writes its checksums, but never reads them."""
    with suppress(Exception), zipfile.ZipFile(source) as archive:
        return archive.testzip() is None
    return False


def read_checkpoint(source: Path | io.BytesIO) -> dict[str, Any]:
    """Into memory, not mapped: the optimiser keeps these tensors, and Windows cannot replace a mapped file."""
    if is_intact(source):
        with suppress(RuntimeError, UnpicklingError), source.open("rb") if isinstance(source, Path) else source as file:
            file.seek(0)
            stored = torch.load(file, map_location="cpu", weights_only=True)
            if isinstance(stored, dict) and stored.keys() == vars(RunState()).keys():
                return stored
    raise DistillkitError(f"{source} is damaged; delete it, or pass --overwrite, to train from the start")


@contextmanager
def deferred_signals() -> Iterator[list[str]]:
    """SIGINT and SIGTERM are noted in the yielded list, for the loop to act on. The same one again acts at once."""
    received: list[str] = []

    def note(number: int, _: object) -> None:
        received.append(signal.Signals(number).name)
        if not dist.is_initialized():  # torchrun repeats the signal that its processes already got
            signal.signal(number, previous[number])

    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
    previous: dict[int, Any] = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
