import os

import pytest

from ppgen.engine.backends import cache


@pytest.fixture(autouse=True)
def isolated_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("PPGEN_CACHE_DIR", str(tmp_path))


def write_library(directory):
    (directory / "step.so").write_bytes(bytes(10))


def test_failed_build_leaves_no_entry():
    with pytest.raises(ZeroDivisionError):
        cache.get_or_build_entry("key", lambda directory: (write_library(directory), 1 / 0))
    assert not list(cache.get_cache_directory().iterdir())


def test_least_recently_used_entry_is_evicted(monkeypatch):
    monkeypatch.setattr(cache, "_MAX_CACHE_BYTES", 25)
    for age, key in enumerate("ab"):
        os.utime(cache.get_or_build_entry(key, write_library), (age, age))
    cache.get_or_build_entry("a", lambda directory: pytest.fail("built again"))
    cache.get_or_build_entry("c", write_library)
    assert {entry.name for entry in cache.get_cache_directory().iterdir()} == {"a", "c"}


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_cache_rejects_world_writable_directory():
    cache.get_or_build_entry("key", write_library).parent.chmod(0o777)
    with pytest.raises(PermissionError, match="other users"):
        cache.get_or_build_entry("key", write_library)


@pytest.mark.parametrize("name", ["step.so", "manifest.json"])
@pytest.mark.parametrize("contents", [b"", b"0123456789", None], ids=["truncated", "overwritten", "deleted"])
def test_damaged_entry_is_rebuilt(name, contents):
    file = cache.get_or_build_entry("key", write_library) / name
    file.unlink() if contents is None else file.write_bytes(contents)
    assert (cache.get_or_build_entry("key", write_library) / "step.so").read_bytes() == bytes(10)
    cache.get_or_build_entry("key", lambda directory: pytest.fail("built again"))


def test_stray_files_are_ignored(monkeypatch):
    root = cache.get_or_build_entry("a", write_library).parent
    (root / ".DS_Store").touch()
    (root / "b").touch()
    (root / "link").symlink_to("absent")
    (root / "notes").mkdir()
    (root / "notes" / "text").write_bytes(bytes(100))
    monkeypatch.setattr(cache, "_MAX_CACHE_BYTES", 25)
    assert (cache.get_or_build_entry("b", write_library) / "step.so").exists()
    assert {file.name for file in root.iterdir()} == {"a", "b", ".DS_Store", "link", "notes"}
