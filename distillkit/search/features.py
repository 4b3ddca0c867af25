"""Keeping the local features of a copy detector's images, so that a search reads few originals."""

from contextlib import suppress

from distillkit.console import progress
from distillkit.data.source import ImageSource
from distillkit.errors import UnreadableImage
from distillkit.search.store import Store
from distillkit.threads import map_ahead
from distillkit.verification.features import VERSION, Features
from distillkit.verification.one_thread import opencv_on_one_thread
from distillkit.verification.references import read_picture

AT_ONCE = 256


def update_features(store: Store) -> None:
    """They are stored by content, and a search makes any that it lacks. So no step of this needs another."""
    with store.transaction():
        store.drop_features(only_unused=store.get("features") == VERSION.decode())
        store.set("features", VERSION.decode())
        missing = store.lacking_features()
    waiting: list[tuple[str, bytes]] = []
    with opencv_on_one_thread(), progress("finding features", len(missing), shown=len(missing) > 16) as advance:
        for count, found in enumerate(map_ahead(_features_of, missing), 1):
            waiting += filter(None, [found])
            if len(waiting) == AT_ONCE or count == len(missing):
                with store.transaction():
                    store.add_features(waiting)
                waiting.clear()
            advance()


def _features_of(file: tuple[str, str]) -> tuple[str, bytes] | None:
    path, digest = file
    with suppress(UnreadableImage):
        return digest, Features.of(read_picture(ImageSource(path), digest)).to_bytes()
    return None
