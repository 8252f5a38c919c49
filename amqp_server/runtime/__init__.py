"""The turn and what it runs on: the scheduler, futures, the poller, threads and the clock."""
