"""An operator's ways to look at messages and routes, and to move messages."""
