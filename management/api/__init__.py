"""RabbitMQ's management HTTP API. Only `listeners` and `rates` load before a client connects."""
