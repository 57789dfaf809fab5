"""The secrets of one attempt at training, and TLS for its connections.

Every listener of an attempt presents the same self-signed certificate, and callers trust no other.
A caller then proves itself with the token, which so crosses the network only encrypted.
"""

import secrets
import ssl
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime

TOKEN_BYTES = 32
_RECORD_HEADER_BYTES = 5  # The last two are the length of the rest.
_WRITE_BYTES = 1 << 20


@dataclass(frozen=True)
class Credentials:
    """A token and, where connections are encrypted, a certificate and its key in PEM."""

    token: bytes = field(repr=False)
    certificate: str = field(default="", repr=False)
    key: str = field(default="", repr=False)  # encrypted with the token

    @classmethod
    def new(cls, *, encrypted: bool) -> "Credentials":
        token = secrets.token_bytes(TOKEN_BYTES)
        return cls(token, *_self_signed(token.hex())) if encrypted else cls(token)

    def listener_context(self) -> ssl.SSLContext | None:
        if context := self._context(ssl.PROTOCOL_TLS_SERVER):
            context.num_tickets = 0  # A ticket would look like the start of a message.
            with tempfile.NamedTemporaryFile("w") as file:  # OpenSSL takes a key only from a file.
                print(self.certificate, self.key, sep="", file=file, flush=True)
                context.load_cert_chain(file.name, password=self.token.hex())
        return context

    def caller_context(self) -> ssl.SSLContext | None:
        if context := self._context(ssl.PROTOCOL_TLS_CLIENT):
            context.check_hostname = False
            context.load_verify_locations(cadata=self.certificate)
        return context

    def _context(self, protocol: int) -> ssl.SSLContext | None:
        if not self.certificate:
            return None
        context = ssl.SSLContext(protocol)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        return context


class TlsSession:
    """TLS on a connection that one thread may write while another reads, unlike an `SSLSocket`.

    It takes one record at a time from `read`. Each message ends with a record, so nothing is left
    over between two messages, and the socket alone tells whether the next one has begun.
    """

    def __init__(
        self, context: ssl.SSLContext, read: Callable[[int], bytes], write: Callable[[bytes], None]
    ) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        is_listener = context.protocol == ssl.PROTOCOL_TLS_SERVER
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=is_listener)
        self._read, self._lock = read, threading.Lock()
        while True:
            try:
                return self._tls.do_handshake()
            except ssl.SSLWantReadError:
                pass
            finally:
                write(self._outgoing.read())
            self._take_record()

    def encrypt(self, parts: list[memoryview]) -> list[memoryview]:
        """Return the bytes to send. They must be sent in the order of these calls."""
        records = []
        for part in parts:
            while part:
                with self._lock:
                    part = part[self._tls.write(part[:_WRITE_BYTES]) :]
                    records.append(memoryview(self._outgoing.read()))
        return records

    def recv_into(self, buffer: memoryview) -> int:
        """Do as a socket's method of this name does."""
        while True:
            with self._lock, suppress(ssl.SSLWantReadError):
                return self._tls.read(len(buffer), buffer)  # type: ignore[return-value]
            self._take_record()

    def _take_record(self) -> None:
        header = self._read(_RECORD_HEADER_BYTES)
        record = header + self._read(int.from_bytes(header[-2:], "big"))
        with self._lock:
            self._incoming.write(record)


def _self_signed(password: str) -> tuple[str, str]:
    """Return a new certificate and its key. It never expires, since clocks may differ."""
    # Only the driver needs this library, and only where Spark encrypts its network.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=spark-hist-boost")
    validity = datetime(1970, 1, 1), datetime(9999, 12, 31)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *validity)
    pem, locked = (
        serialization.Encoding.PEM,
        serialization.BestAvailableEncryption(password.encode()),
    )
    return (
        builder.sign(key, hashes.SHA256()).public_bytes(pem).decode(),
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, locked).decode(),
    )
