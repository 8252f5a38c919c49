"""Several nodes as one broker. A single node never imports this.

`docs/architecture.md` says what each folder holds. A node is known by the id of its data
directory, its *disk*. Each start is a new *incarnation*, numbered by etcd's revision.
"""
