"""The protocols that clients speak. Each takes bytes in and gives bytes out, with no socket."""
