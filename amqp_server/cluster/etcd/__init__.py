"""A client for etcd, and this node's copy of the cluster's keys."""
