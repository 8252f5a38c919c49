"""Watch memory and disk space, and raise an alarm while either is short."""
