"""What a client holds while it consumes, and how it settles that, in any protocol."""
