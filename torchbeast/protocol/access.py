"""Who may talk to a server: TLS, mutual TLS and a bearer token, read from the user's files."""

import base64
import dataclasses
import hmac
import os
import re
import ssl
from collections.abc import Callable
from typing import Any, Protocol

import grpc

from torchbeast import _core
from torchbeast.errors import UsageError
from torchbeast.files import create_memory_file, read_text

_HEADER = "authorization"
# Probes, such as Kubernetes', cannot send a token.
_OPEN_METHOD = "/grpc.health.v1.Health/Check"
_CERTIFICATE = re.compile(rb"(?s)-----BEGIN CERTIFICATE-----(.*?)-----END")
# Their object identifiers, in DER.
_UNUSABLE = {
    "Ed25519": bytes.fromhex("300506032b6570"),
    "Ed448": bytes.fromhex("300506032b6571"),
    "P-521": bytes.fromhex("06052b81040023"),
}
_TOKEN = re.compile(r"[!-~]{1,4096}")


class AccessFiles(Protocol):
    tls_ca: str | None
    tls_cert: str | None
    tls_key: str | None
    token_file: str | None


@dataclasses.dataclass(frozen=True, repr=False)
class Access:
    """The first three are PEM. It has no repr, so that no traceback can show a secret."""

    authorities: bytes = b""
    certificate: bytes = b""
    key: bytes = b""
    token: str = ""

    @property
    def metadata(self) -> dict[str, str]:
        return {_HEADER: f"Bearer {self.token}"} if self.token else {}


def read_access(files: AccessFiles, is_server: bool) -> Access:
    if bool(files.tls_cert) != bool(files.tls_key):
        raise UsageError("--tls_cert and --tls_key go together. Give both.")
    if is_server and files.tls_ca and not files.tls_cert:
        raise UsageError("--tls_ca checks learners over TLS. Add --tls_cert and --tls_key.")
    if not is_server and files.tls_cert and not files.tls_ca:
        raise UsageError("--tls_cert needs --tls_ca, the authority that signed the servers'.")
    access = Access(
        _read_certificates(files.tls_ca, "--tls_ca"),
        _read_certificates(files.tls_cert, "--tls_cert"),
        _read_pem(files.tls_key, "--tls_key"),
        _read_token(files.token_file),
    )
    for pem, flag in ((access.certificate, "--tls_cert"), (access.authorities, "--tls_ca")):
        _check_algorithms(pem, flag)
    if files.tls_cert and files.tls_key:
        _check_pair(access, files.tls_cert, files.tls_key)
    return access


def uses_native_grpc() -> bool:
    """Whether the build has gRPC C++, and TORCHBEAST_NATIVE_GRPC does not rule it out."""
    wish = os.environ.get("TORCHBEAST_NATIVE_GRPC", "").upper() or "AUTO"
    is_built = hasattr(_core, "GrpcLink")
    if wish not in ("ON", "OFF", "AUTO"):
        raise UsageError(f"TORCHBEAST_NATIVE_GRPC is {wish}. Set it to ON or OFF, or unset it.")
    if wish == "ON" and not is_built:
        raise UsageError(
            "TORCHBEAST_NATIVE_GRPC is ON, but torchbeast was built without gRPC C++. "
            "Reinstall it with that variable set, or unset it."
        )
    return is_built and wish != "OFF"


class TokenCheck(grpc.ServerInterceptor):
    """Refuses a call before any of its messages is read."""

    def __init__(self, access: Access) -> None:
        self._expected = access.metadata[_HEADER].encode()

    def intercept_service(self, continuation: Callable[..., Any], details: Any) -> Any:
        given = dict(details.invocation_metadata).get(_HEADER, "").encode(errors="replace")
        if details.method == _OPEN_METHOD or hmac.compare_digest(given, self._expected):
            return continuation(details)
        cause = f"The token is {'wrong' if given else 'missing'}. Give the server's --token_file."
        return grpc.stream_stream_rpc_method_handler(
            lambda _, context: context.abort(grpc.StatusCode.UNAUTHENTICATED, cause)
        )


def _read_token(name: str | None) -> str:
    if name and not _TOKEN.fullmatch(token := read_text(name, "--token_file").strip()):
        raise UsageError(
            f"--token_file {name} must hold one word of up to 4,096 ASCII characters. "
            "Make one with `openssl rand -hex 32`."
        )
    return token if name else ""


def _read_pem(name: str | None, flag: str) -> bytes:
    lines = read_text(name, flag).splitlines() if name else []
    return "".join(f"{line.strip()}\n" for line in lines if line.strip()).encode("ascii", "ignore")


def _read_certificates(name: str | None, flag: str) -> bytes:
    pem = _read_pem(name, flag)
    try:
        if name:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem.decode())
    except (ssl.SSLError, ValueError):
        raise UsageError(f"{flag} {name} holds no PEM certificate. Fix the path.") from None
    return pem


def _check_algorithms(pem: bytes, flag: str) -> None:
    """Python accepts these, and gRPC's handshake then fails with no word of the cause."""
    certificates = list(map(base64.b64decode, _CERTIFICATE.findall(pem)))
    for name, identifier in _UNUSABLE.items():
        # A bundle of authorities may hold others that will do.
        checked = certificates[:1] if flag == "--tls_cert" else certificates
        if checked and all(identifier in certificate for certificate in checked):
            raise UsageError(
                f"{flag} has a key or a signature of {name}, which gRPC cannot use. "
                "Make the certificates with P-256, P-384 or RSA."
            )


def _check_pair(access: Access, certificate_name: str, key_name: str) -> None:
    """gRPC would only say that it cannot listen, or connect."""
    with open(create_memory_file("pair"), "wb", buffering=0) as pair:  # noqa: PTH123
        pair.write(access.certificate + access.key)
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(f"/proc/self/fd/{pair.fileno()}", password="")
        except ssl.SSLError:
            raise UsageError(
                f"--tls_key {key_name} is not the unencrypted PEM key of {certificate_name}. "
                "Give the pair."
            ) from None
