"""Send on a socket that never blocks, through TLS if it has that."""

# Compiled with mypyc.

from __future__ import annotations

import socket

from amqp_server.server.tls import TlsFilter
from amqp_server.wire.output import Output


class Transport:
    """Its methods raise `OSError` once the other side has gone."""

    def __init__(self, sock: socket.socket, tls: TlsFilter | None, output: Output) -> None:
        self._socket = sock
        self._sendmsg = sock.sendmsg
        self._tls = tls
        self._output = output

    def send(self) -> int:
        """Return how many bytes of the output it took."""
        output, tls = self._output, self._tls
        if tls is None:
            return self._write(output)
        taken_bytes = 0
        if tls.is_established and output.size_bytes and not tls.encrypted.size_bytes:
            taken_bytes = tls.encrypt(output)
        self._write(tls.encrypted)
        return taken_bytes

    def has_more(self) -> bool:
        """Whether it would send if the socket had room."""
        tls = self._tls
        if tls is None:
            return self._output.size_bytes > 0
        return tls.encrypted.size_bytes > 0 or (tls.is_established and self._output.size_bytes > 0)

    def end(self) -> None:
        """Tell the other side that nothing more will come."""
        if self._tls is not None:
            self._tls.close()
            self._write(self._tls.encrypted)
        self._socket.shutdown(socket.SHUT_WR)

    def _write(self, output: Output) -> int:
        try:
            sent_bytes: int = self._sendmsg(output.peek()) if output.size_bytes else 0
        except BlockingIOError:
            return 0
        output.consume(sent_bytes)
        return sent_bytes
