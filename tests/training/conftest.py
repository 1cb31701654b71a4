from embedding.conftest import private_cache  # noqa: F401
