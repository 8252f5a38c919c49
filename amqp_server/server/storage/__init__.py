"""The threads that do a store's disk work, and when they do it."""
