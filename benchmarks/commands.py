"""How long the commands take, and what a query costs once its model is exported."""

from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import distillkit
from benchmarks.harness import Settings, isolated, shell_seconds, timed
from distillkit.data.listing import find_images
from distillkit.report.tables import Table


def query_seconds(model: Path, photos: list[str]) -> float:
    loaded = distillkit.load_model(model, "cpu")
    return median(timed(loaded.embed, [path]) for path in photos)


def manifest_seconds(folder: Path, rows: int) -> float:
    """Listing and splitting. The files are empty: reading images is a separate, cached pass."""
    from distillkit.data.readers import list_items
    from distillkit.recipe.schema import Data
    from distillkit.tasks.splits import split_items

    for number in range(1000):
        (folder / "files").mkdir(exist_ok=True)
        (folder / "files" / f"{number}.jpg").touch()
        (folder / str(number)).symlink_to("files")
    lines = (f"{row // 1000}/{row % 1000}.jpg,{row // 10}\n" for row in range(rows))
    (folder / "manifest.csv").write_text("path,label\n" + "".join(lines))
    data = Data(layout="manifest", root=folder)

    def split() -> None:
        items = list_items(data)
        for item in items:
            item.digest = item.key
        split_items(items, data)

    return timed(split)


def measure(settings: Settings) -> Table:
    rows = [
        [f"distillkit {name}", f"{median(shell_seconds(name) for _ in range(3)):.2f} s"]
        for name in ("--help", "recipes")
    ]
    rows.append(
        ["distillkit check aml/small", f"{shell_seconds('check', 'aml/small', f'data.root={settings.photos}'):.1f} s"]
    )
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        seconds, peak = isolated(manifest_seconds, folder, 10**6)
        rows.append(["listing and splitting a million-row manifest", f"{seconds:.1f} s, {peak} GB"])
        if settings.run:
            teacher, student, photos = (
                settings.run / "teacher",
                settings.run / "student",
                find_images(settings.photos)[::8],
            )
            fp32, int8 = folder / "fp32.onnx", folder / "int8.onnx"
            commands = {
                "export": ("export", student, "--out", fp32),
                "export --int8": ("export", student, "--out", int8, "--int8"),
                f"index, {len(photos)} images": ("index", teacher, *photos, "--out", folder / "index"),
                "search, torch student": ("search", folder / "index", photos[0], "--model", student),
                "search, int8 student": ("search", folder / "index", photos[0], "--model", int8),
            }
            rows += [[f"distillkit {name}", f"{shell_seconds(*command):.1f} s"] for name, command in commands.items()]
            models = {"torch teacher": teacher, "torch student": student, "ONNX student": fp32, "int8 student": int8}
            times = {name: isolated(query_seconds, model, photos)[0] for name, model in models.items()}
            rows += [
                [f"one JPEG to its embedding, {name}", f"{1000 * s:.2f} ms, {times['torch teacher'] / s:.1f}x"]
                for name, s in times.items()
            ]
    return Table(["what", "time"], rows)
