from types import SimpleNamespace

from omni_serve.batch import progress


def test_the_time_left_goes_by_the_amount_of_text(monkeypatch, capsys):
    clock = iter([0, 10, 20, 25, 80])
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    tasks = [SimpleNamespace(prompt=SimpleNamespace(content="a" * n)) for n in (9, 9, 9, 49)]
    with progress.show_progress(tasks, by_text=True) as shown:
        for task in tasks:
            shown.advance(task)
    assert capsys.readouterr().err.splitlines() == [
        "1/4 prompts in 10 s",
        "2/4 prompts in 20 s: 25%, 01:00 left",
        "4/4 prompts in 80 s",
    ]
