"""What one client feels of another's mass events. __main__.py says how to run it."""

import harness  # noqa: F401 (it puts tests/support on the path)
