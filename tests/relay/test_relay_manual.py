import manual

from tvm_softmax import relay
from tvm_softmax.cuda import gpu
from tvm_softmax.relay import tune


def test_every_block_runs(tmp_path, monkeypatch):
    outcomes = []

    def briefly(tasks, logs, trials):
        outcomes.extend(tune.tune_tasks(tasks, logs, trials=1, emulate=not gpu.count()))
        for log in tmp_path.glob(f"{logs}/*-emulator.json"):
            log.replace(log.with_name(log.name.replace("-emulator", "")))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(relay, "tune_tasks", briefly)
    monkeypatch.setattr(tune, "_POPULATION", 8)
    manual.follow(manual.ROOT / "docs/relay.md")
    assert [(each.name.split()[1], each.reason) for each in outcomes] == [("softmax", "")] * 2
