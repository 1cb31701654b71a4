"""Few-shot evaluation and prototypical networks on fused C++ and Triton kernels."""

import lazy_loader

__version__ = "0.2.0"

# __init__.pyi lists the names. They load late, so that the commands' help does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
