"""Which nodes are alive, and whether their disks can be trusted."""
