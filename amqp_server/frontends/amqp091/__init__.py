"""Connection and channel state machines: bytes in, bytes out, no socket."""
