"""Who is at the other end of a connection."""

from dataclasses import dataclass, field


def endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@dataclass(eq=False)
class ClientInfo:
    host: str
    port: int
    local_host: str
    local_port: int
    uses_tls: bool = False
    tls_version: str | None = None
    certificate_name: str | None = None  # the common name of a verified client certificate
    mechanism: str = ""
    properties: dict[str, object] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """As RabbitMQ names a connection."""
        return f"{endpoint(self.host, self.port)} -> {endpoint(self.local_host, self.local_port)}"

    def supports(self, capability: str) -> bool:
        capabilities = self.properties.get("capabilities")
        return isinstance(capabilities, dict) and capabilities.get(capability) is True

    def _label(self) -> str:
        """The name that the client gave its connection, if any."""
        label = self.properties.get("connection_name")
        return label[:80] if isinstance(label, str) else ""

    def describe(self) -> str:
        """For the log."""
        label, address = self._label(), endpoint(self.host, self.port)
        return f"{address} ({label!r})" if label else address

    def sender(self, user: str) -> str:
        """For lists of messages. What the broker knows comes before what the client claims."""
        label, who = self._label(), f"{user}@{endpoint(self.host, self.port)}"
        return f"{who} ({label})" if label else who
