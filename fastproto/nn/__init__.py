"""The prototypical loss, as functions and as modules."""

from fastproto.nn.modules import ProtoNet, PrototypicalLoss

__all__ = ["ProtoNet", "PrototypicalLoss"]
