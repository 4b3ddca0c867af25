import re
import shutil

from distillkit import run


def test_the_report_is_one_offline_file_and_names_stay_text(recipe, photos, tmp_path):
    root = shutil.copytree(photos, tmp_path / "photos")
    for folder in list(root.iterdir()):
        folder.rename(folder.with_name(f'"><script>{folder.name}'))
    run(recipe, tmp_path / "run", {"data.root": root})
    page = (tmp_path / "run" / "report.html").read_text(encoding="utf-8")
    assert "<script" not in page and "&lt;script&gt;class" in page
    assert all(target.startswith("data:") for target in re.findall(r'(?:src|href)="([^"]*)"', page))
    assert page.count("image/svg+xml") == 3 and "Training views" in page and "Worst failures" in page
    samples = page.split('<div class="sample">')[3:]
    assert len(samples) == 8
    for sample in samples:
        wanted, *matches = re.findall(r'<figure class="(\w*)".*?(class\d)</figcaption>', sample)
        assert len(matches) == 15 and all((mark == "right") == (name == wanted[1]) for mark, name in matches)
