"""A client for etcd, the cluster's keys in it, and this node's view and backup of them."""
