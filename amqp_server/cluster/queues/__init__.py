"""A queue on each node: led here, mirrored here, or reached through its leader."""
