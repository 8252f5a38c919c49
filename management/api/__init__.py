"""RabbitMQ's management HTTP API.

Only `listeners` and `rates` load when the broker starts. The rest loads when the first client
connects, which keeps the start quick.
"""
