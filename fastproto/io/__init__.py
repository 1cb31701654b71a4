"""Files to plain arrays and back."""

from typing import TYPE_CHECKING

import lazy_loader

# Lazily, as the commands' help needs neither Arrow nor torch.
__getattr__, __dir__, _ = lazy_loader.attach(
    __name__, submod_attrs={"formats": ["read_table"], "tables": ["read_annotations"]}
)
if TYPE_CHECKING:
    from fastproto.io.formats import read_table as read_table
    from fastproto.io.tables import read_annotations as read_annotations
