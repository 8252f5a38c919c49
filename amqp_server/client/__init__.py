"""The AMQP 0-9-1 client: a protocol core without I/O, and a driver for it that blocks."""
