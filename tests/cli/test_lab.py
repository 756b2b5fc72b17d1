import base64
import json

from shardlab.cli import main
from shardlab.notebook import lessons


def test_lab_adds_missing_lessons_with_their_figures_and_overwrites_nothing(tmp_path, capsys):
    (tmp_path / "00_ranks.ipynb").write_text("my work")
    assert main(["lab", str(tmp_path), "--copy-only"]) == 0
    assert f"({len(lessons.shipped()) - 1} added)" in capsys.readouterr().out
    assert (tmp_path / "00_ranks.ipynb").read_text() == "my work"
    copy = (tmp_path / "01_collectives.ipynb").read_text()
    attached = {name for cell in json.loads(copy)["cells"] for name in cell.get("attachments", ())}
    assert "01_tree.gif" in attached and "../images" not in copy


def test_figures_can_be_in_the_text_for_colab(tmp_path):
    assert main(["lab", str(tmp_path), "--copy-only", "--inline-figures"]) == 0
    copy = (tmp_path / "01_collectives.ipynb").read_text()
    tree = base64.b64encode((lessons.ROOT / "images" / "01_tree.gif").read_bytes()).decode()
    assert f"](data:image/gif;base64,{tree})" in copy
    assert "../images" not in copy and "attachment" not in copy


def test_a_folder_that_cannot_be_made_gets_one_line(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(["lab", str(tmp_path / "file" / "work")]) == 2
    assert "Name another folder" in capsys.readouterr().err
