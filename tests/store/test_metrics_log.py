"""A run's metrics are in one log, which is read once however often it is asked for."""

import json

from helpers import go, quick, stop_at

from diffusion_kit import Run


def test_a_checkpoint_does_not_grow_with_the_updates():
    run = go(quick(model="practice-sd", steps=20, batch_size=1, checkpoint_every=10, keep_checkpoints=0))
    sizes = {sum(file.stat().st_size for file in folder.iterdir()) for folder in (run.path / "checkpoints").iterdir()}
    assert len(sizes) == 1


def test_each_line_is_parsed_once(monkeypatch):
    parsed, loads = [], json.loads
    monkeypatch.setattr(json, "loads", lambda text, **options: parsed.append(text) or loads(text, **options))
    config = quick(model="practice-sd", steps=12, batch_size=1)
    go(config, lambda trainer: Run(config.out).metrics)
    assert sum(text.startswith(b'{"step": 1,') for text in parsed if isinstance(text, bytes)) == 1


def test_a_reader_follows_a_rewound_log_and_cannot_change_it():
    config = quick(checkpoint_every=0)
    run = go(config, stop_at(2))
    whole = (run.path / "metrics.jsonl").read_text()
    (run.path / "metrics.jsonl").write_text(whole + '{"step": 3, "loss": 99}\n')
    assert run.metrics[2]["loss"] == 99
    run.metrics[0]["loss"] = 99
    assert 99 not in [line["loss"] for line in go(config).metrics]
