import pytest

from fastproto.embedding import downloads


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    """No test touches the user's cache, or can reach the real archives."""
    monkeypatch.setenv("FASTPROTO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(downloads, "OMNIGLOT", {"unreachable://images_background.zip": "md5:0"})
    monkeypatch.setattr(downloads, "CIFAR100", {"unreachable://cifar-100-binary.tar.gz": "md5:0"})
    return tmp_path / "cache"
