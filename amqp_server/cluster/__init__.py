"""Several nodes as one broker. A single node never imports this.

    etcd, view, membership      what etcd knows, and this node's lease
    definition_log, catalog,    one order for all changes to definitions
      following
    admission, joining          whether a node may join, and the data that it brings
    stamps                      whether its directory has lost what it had synced
    peer_link, peers, messages  sockets between nodes
    suspicion                   that a node has died, before its lease says so
    placement, replication      who leads a queue and who is in sync; no I/O
    copies, leading, mirroring  those two, on real backlogs
    queue, remote, hosting      a queue as every node has it, and the way to its leader
    steward, janitor, node      keeping all that in step

A node is known by the id of its data directory, its *disk*. Each start is a new *incarnation*,
numbered by etcd's revision.
"""
