"""The error for a run that failed because of what the broker did."""

from amqp_server.client.errors import ClientError


class LoadError(ClientError):
    """A message was refused, lost, repeated or changed, or the broker stopped the run otherwise."""
