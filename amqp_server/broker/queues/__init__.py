"""Queues: their interface, their types, and the parts of one that is held on this node."""
