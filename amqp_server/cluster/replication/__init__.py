"""Copies of a queue, and the records that keep them equal."""
