import manual


def test_every_block_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manual.follow(manual.ROOT / "docs/relay.md")
