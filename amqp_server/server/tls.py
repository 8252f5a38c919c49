"""TLS as a filter on a connection's bytes."""

# Compiled with mypyc.

import contextlib
import ssl

from amqp_server.server.settings import Settings, StartupError
from amqp_server.wire.output import Output

_CHUNK_BYTES = 256 * 1024


def server_context(settings: Settings) -> ssl.SSLContext | None:
    """None if TLS is not configured. With a CA, clients may present certificates."""
    if settings.tls_cert is None:
        if settings.tls_key or settings.tls_ca or settings.tls_only or settings.tls_port:
            raise StartupError("the TLS options need a certificate; give one with --tls-cert")
        return None
    if settings.tls_require_client_cert and settings.tls_ca is None:
        raise StartupError("--tls-require-client-cert needs --tls-ca to check certificates with")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION
    files = f"{settings.tls_cert} and {settings.tls_key}" if settings.tls_key else settings.tls_cert
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except OSError as error:
        raise StartupError(f"cannot load a certificate and its key from {files}: {error}") from None
    if settings.tls_ca is not None:
        try:
            context.load_verify_locations(settings.tls_ca)
        except OSError as error:
            raise StartupError(f"cannot load a CA from {settings.tls_ca}: {error}") from None
        required = settings.tls_require_client_cert
        context.verify_mode = ssl.CERT_REQUIRED if required else ssl.CERT_OPTIONAL
    return context


class TlsFilter:
    """Raises `ssl.SSLError`, after which `encrypted` may hold an alert for the client."""

    def __init__(self, context: ssl.SSLContext, server_name: str | None = None) -> None:
        """With the name of a server, this is the client's end."""
        self.encrypted = Output()
        self.is_established = False
        self.has_ended = False
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = context.wrap_bio(
            self._incoming, self._outgoing, server_name is None, server_name
        )

    def version(self) -> str | None:
        return self._session.version()

    def certificate_name(self) -> str | None:
        certificate = self._session.getpeercert() or {}
        parts = (part for name in certificate.get("subject", ()) for part in name)
        return next((part[1] for part in parts if part[0] == "commonName"), None)

    def decrypt(self, data: bytes) -> bytes:
        self._incoming.write(data)
        parts = []
        try:
            if not self.is_established:
                self._session.do_handshake()
                self.is_established = True
            while self._incoming.pending or self._session.pending():
                parts.append(self._session.read(16 * 1024))
                if not parts[-1]:
                    self.has_ended = True
                    break
        except ssl.SSLWantReadError:
            pass
        finally:
            self._collect()
        return b"".join(parts)

    def encrypt(self, plain: Output) -> int:
        """Take some of `plain`, and return how much."""
        taken_bytes = 0
        for buffer in plain.peek():
            taken_bytes += self._session.write(memoryview(buffer)[:_CHUNK_BYTES])
            if taken_bytes >= _CHUNK_BYTES:
                break
        plain.consume(taken_bytes)
        self._collect()
        return taken_bytes

    def close(self) -> None:
        with contextlib.suppress(ssl.SSLError):  # it wants the client's answer, and we don't
            self._session.unwrap()
        self._collect()

    def _collect(self) -> None:
        if self._outgoing.pending:
            self.encrypted.whole(self._outgoing.read())
