"""What can go wrong in a transfer."""


class TransportError(RuntimeError):
    """A transfer failed. Its destination may hold part of the data."""


class PeerLost(TransportError):
    """The peer cannot be reached, closed the connection, or stayed silent for too long."""


class Refused(TransportError):
    """The peer turned a request down: a wrong token, a stale descriptor, a range out of bounds."""


class Stale(Refused):
    """The descriptor's memory is no longer registered."""


class Cancelled(TransportError):
    """The transfer was cancelled, or its endpoint was closed."""


class MalformedFrame(TransportError):
    """The bytes on a connection are not a frame of this protocol."""
