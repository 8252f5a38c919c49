"""Keep the same virtual hosts, users, exchanges, queues and bindings on every node."""
