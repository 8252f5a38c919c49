"""The connections between nodes, and what nodes say over them."""
