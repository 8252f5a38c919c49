"""Rebuild etcd's keys from the nodes' directories, and account for every copy."""
