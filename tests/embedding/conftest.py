import functools

import pytest

from fastproto.embedding import downloads


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    """No test touches the user's cache, or can reach the real archives."""
    monkeypatch.setenv("FASTPROTO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(downloads, "OMNIGLOT", {"unreachable://images_background.zip": "md5:0"})
    monkeypatch.setattr(downloads, "CIFAR100", {"unreachable://cifar-100-binary.tar.gz": "md5:0"})
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Returns the folder of one of tiny_models.py's, made on its first use."""
    pytest.importorskip("sentence_transformers")
    from embedding import tiny_models

    return functools.cache(lambda name: tiny_models.save(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def real():
    """Returns a Hugging Face name as it is, or skips the test if that model cannot be had."""
    hub = pytest.importorskip("huggingface_hub")

    def fetch(name):
        try:
            hub.hf_hub_download(name, "model.safetensors")
        except OSError as error:
            pytest.skip(f"{name} cannot be had: {error}")
        return name

    return fetch
