"""What heads and per-episode transforms share."""

from fastproto.episodes.rows import State, Support
from fastproto.kernels import Step
from fastproto.utils.names import Named


class EpisodeStep(Named):
    """Something that is fitted on each episode's supports.

    Attributes:
        rotation_invariant: whether it depends on the rows only through their inner products. If
            so they may come in coordinates of their span, which is faster where D is large.
        shift_invariant: whether adding one vector to every row changes no decision. If so that
            span is taken about a support, which keeps the digits under a shared offset.
    """

    rotation_invariant: bool = False
    shift_invariant: bool = False

    def fit(self, support: Support) -> State:
        """Return all that is needed of the supports, as named tensors, which can be saved."""
        raise NotImplementedError

    def kernel_steps(self, ways: int, shots: tuple[int, ...], dim: int) -> tuple[Step, ...] | None:
        """Return the built-in steps that this equals on such episodes, for a fused kernel."""
        return (Step(self.kind, self.arguments),) if self.is_built_in else None

    def __repr__(self) -> str:
        return f"<{self.name}>"
