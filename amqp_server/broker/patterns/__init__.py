"""The regular expressions in permissions and policies, read as RabbitMQ reads them."""
