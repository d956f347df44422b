"""What a folder lists for Hugging Face's `audiofolder`."""

import pytest

from tests.batch.tones import read_lines

SPLIT_LIKE = [{"id": "contest", "prompt": "a"}, {"id": "test_1", "prompt": "b"}]


def test_each_column_has_one_type_and_a_name_of_its_own(workspace):
    columns = {
        "mixed": [1, "a", True],
        "numbers": [1, 2.5, float("nan")],
        "huge": [1, 2**70, None],
        "tags": [["a"], [], None],
        "nested": [{"a": 1}, [1], None],
        "audio": "abc",
        "audio_": "def",
        "old_file_name": "ghi",
    }
    workspace.resume(
        [{"prompt": "a"} | {key: columns[key][n] for key in columns} for n in range(3)]
    )
    rows = read_lines(workspace.out / "metadata.jsonl")
    assert {key: [row[key] for row in rows] for key in list(rows[0])[8:]} == {
        "mixed": ["1", "a", "true"],
        "numbers": [1.0, 2.5, None],
        "huge": ["1", str(2**70), None],
        "tags": [["a"], [], None],
        "nested": ['{"a": 1}', "[1]", None],
        "audio_": list("abc"),
        "audio__": list("def"),
        "old_file_name_": list("ghi"),
    }


def test_a_change_of_an_own_column_changes_only_the_lists(workspace):
    workspace.resume([{"prompt": "a", "x": 1}])
    assert workspace.resume([{"prompt": "a", "y": 2}]) == []
    (row,) = read_lines(workspace.out / "metadata.jsonl")
    assert row["y"] == 2 and "x" not in row


def test_names_that_would_be_taken_for_splits_get_a_folder_of_links(workspace):
    workspace.resume(SPLIT_LIKE)
    links = workspace.out / "audiofolder-train"
    files = [(links / row["file_name"]).resolve() for row in read_lines(links / "metadata.jsonl")]
    assert files == [workspace.out / "contest.wav", workspace.out / "test_1.wav"]
    workspace.resume(SPLIT_LIKE[:1], "--prune")
    assert not links.exists()


@pytest.mark.parametrize("flag", ["--resume", "--overwrite"])
@pytest.mark.parametrize("ours_first", [False, True])
def test_a_users_files_in_the_folder_of_links_stay(workspace, flag, ours_first):
    if ours_first:
        workspace.resume(SPLIT_LIKE)
    mine = workspace.out / "audiofolder-train/mine.wav"
    mine.parent.mkdir(parents=True, exist_ok=True)
    mine.write_text("mine")
    assert workspace.run(SPLIT_LIKE, flag, "--speed=2") == 0
    assert mine.read_text() == "mine"


@pytest.mark.parametrize("edited", [False, True])
def test_a_list_that_a_user_wrote_or_edited_is_left_alone(workspace, caplog, edited):
    path = workspace.out / "metadata.jsonl"
    workspace.resume(["a"])
    text = path.read_text().replace('"text": "a"', '"text": "A!"') if edited else '{"file_name": 1}'
    path.write_text(text)
    workspace.resume(["a", "b"])
    assert path.read_text() == text
    assert "left as it is" in caplog.text
    path.unlink()
    assert workspace.resume(["a", "b"]) == []
    assert [row["text"] for row in read_lines(path)] == ["a", "b"]
