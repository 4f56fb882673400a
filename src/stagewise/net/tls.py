"""The TLS credentials that follow from the shared key.

Both ends derive the same certificate authority from the key, and each signs itself a certificate with it. So a
handshake succeeds exactly when both hold the key, and the key itself never travels.
"""

import datetime
import hashlib
import hmac
import ssl

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from stagewise.net import diagnosis, tcp
from stagewise.net.diagnosis import DialError

SERVER_NAME = "stagewise"
_AUTHORITY = f"{SERVER_NAME} authority"


class Credentials:
    """The certificates and the private key that follow from the shared key, as PEM text for gRPC."""

    def __init__(self, key: bytes) -> None:
        digest = hmac.digest(key, b"stagewise certificate authority 1", hashlib.sha256)
        self._authority_key = ec.derive_private_key(1 + int.from_bytes(digest[:31], "big"), ec.SECP256R1())
        private_key = ec.generate_private_key(ec.SECP256R1())
        self.authority = self._sign(_AUTHORITY, self._authority_key, is_authority=True)
        self.certificate = self._sign(SERVER_NAME, private_key, is_authority=False)
        self.private_key = private_key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )

    def signed(self, certificate: bytes) -> bool:
        """Return whether a certificate, in DER form, comes from a holder of this key."""
        try:
            authority = x509.load_pem_x509_certificate(self.authority)
            x509.load_der_x509_certificate(certificate).verify_directly_issued_by(authority)
        except (ValueError, TypeError, InvalidSignature):
            return False
        return True

    def _sign(self, name: str, key: ec.EllipticCurvePrivateKey, is_authority: bool) -> bytes:
        certificate = (
            x509.CertificateBuilder()
            .subject_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)]))
            .issuer_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, _AUTHORITY)]))
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            # Valid at any time: a wrong clock should not look like a wrong key.
            .not_valid_before(datetime.datetime(1970, 1, 2))
            .not_valid_after(datetime.datetime(2200, 1, 1))
            .add_extension(x509.BasicConstraints(ca=is_authority, path_length=None), critical=True)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME)]), critical=False)
            .sign(self._authority_key, hashes.SHA256())
        )
        return certificate.public_bytes(serialization.Encoding.PEM)


def why_handshake_failed(address: str, port: int, credentials: Credentials) -> str:
    """Return the cause of a failed handshake, judging by the certificate that the other end shows."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    try:
        with tcp.connect(address, port) as plain:
            plain.settimeout(tcp.CONNECT_SECONDS)
            with context.wrap_socket(plain) as wrapped:
                certificate = wrapped.getpeercert(binary_form=True) or b""
    except DialError as error:
        return error.cause
    except OSError:
        return diagnosis.NOT_STAGEWISE
    if _AUTHORITY.encode() not in certificate:
        return diagnosis.NOT_STAGEWISE
    return diagnosis.FILTERED if credentials.signed(certificate) else diagnosis.WRONG_KEY
