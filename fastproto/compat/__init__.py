"""Drop-ins for other libraries' prototype calls. They disagree, so each has a module."""

from fastproto.compat import easyfsl, learn2learn, orobix, torchmeta

__all__ = ["easyfsl", "learn2learn", "orobix", "torchmeta"]
