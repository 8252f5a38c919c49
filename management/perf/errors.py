"""The error for a run that the broker has spoiled."""

from amqp_server.client.errors import ClientError


class LoadError(ClientError):
    """A message was refused, lost, repeated or changed, or the broker stopped the run otherwise."""
