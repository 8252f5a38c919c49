"""Exchanges, bindings and delays: the way from a publish to its queues and its receipt."""
