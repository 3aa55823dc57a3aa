import os
import time

from transformer import caches


def test_a_cache_drops_its_oldest_entries_but_none_that_was_used_lately(tmp_path, monkeypatch):
    monkeypatch.setenv("TRANSFORMER_CACHE_DIR", str(tmp_path))
    for name, days in dict(oldest=90, revived=80, old=70, older=75, recent=1).items():
        (folder := tmp_path / "tokens" / name).mkdir(parents=True)
        (folder / "shard").write_bytes(bytes(100))
        os.utime(folder, (time.time() - days * 86400,) * 2)

    def kept(limit, used=None):
        monkeypatch.setitem(caches.LIMITS, "tokens", limit)
        caches.trim_cache("tokens", used)
        return {path.name for path in (tmp_path / "tokens").iterdir() if path.is_dir()}

    assert len(kept(500)) == 5
    assert kept(300, tmp_path / "tokens/revived") == {"revived", "old", "recent"}
    assert kept(0) == {"revived", "recent"}
