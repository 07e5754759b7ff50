"""A federated study on a real Flower SuperLink and SuperNodes, all on this machine and over TLS.

python scripts/flower_loopback.py --sites 2 dataset=roads federation=fedavg federation.rounds=2

It runs the commands that docs/traffic.md gives for the server and the sites, with a throwaway certificate and keys.
"""

import argparse
import datetime
import ipaddress
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

HOST = "127.0.0.1"
TRAIN = [sys.executable, str(Path(__file__).parents[1] / "src/train.py")]


def write_certificate(folder: Path) -> tuple[Path, Path]:
    """A self-signed certificate for the loopback address, which is its own authority, and its key."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, HOST)])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(minutes=5))
        .not_valid_after(now + datetime.timedelta(days=30))
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(HOST))]), False)
        .sign(key, hashes.SHA256())
    )
    pem, paths = serialization.Encoding.PEM, (folder / "server.pem", folder / "server.key")
    paths[0].write_bytes(certificate.public_bytes(pem))
    paths[1].write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return paths


def write_site_key(folder: Path, site: int) -> Path:
    """As `ssh-keygen -t ecdsa -b 384` does. The public key lies beside it, as NAME.pub."""
    key, path = ec.generate_private_key(ec.SECP384R1()), folder / f"site{site}"
    private = serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption()
    path.write_bytes(key.private_bytes(*private))
    public = key.public_key().public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH)
    path.with_suffix(".pub").write_bytes(public)
    return path


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sites", type=int, default=2)
    known, overrides = parser.parse_known_args()
    with socket.create_server((HOST, 0)) as spare:
        address = f"{HOST}:{spare.getsockname()[1]}"
    with tempfile.TemporaryDirectory() as folder:
        certificate, key = write_certificate(Path(folder))
        common = [*TRAIN, *overrides, f"federation.clients={known.sites}"]
        common += [f"federation.flower.address={address}", f"federation.flower.ca_certificate={certificate}"]
        secrets = [f"federation.flower.certificate={certificate}", f"federation.flower.key={key}"]
        keys = [write_site_key(Path(folder), site) for site in range(known.sites)]
        public = ",".join(f"{key}.pub" for key in keys)
        server = subprocess.Popen([*common, *secrets, f"federation.flower.site_keys=[{public}]"])
        sites = [
            subprocess.Popen([*common, f"federation.flower.site={site}", f"federation.flower.site_key={key}"])
            for site, key in enumerate(keys)
        ]
        signal.signal(signal.SIGTERM, lambda *_: server.terminate())
        signal.signal(signal.SIGINT, lambda *_: server.terminate())
        try:
            while True:
                try:
                    return server.wait(0.5)
                except subprocess.TimeoutExpired:
                    if mistake := next((site for site in sites if site.poll() == 2), None):
                        return mistake.returncode  # the server would wait for that site
        finally:
            for process in (server, *sites):
                process.terminate()
            for process in (server, *sites):
                process.wait()


if __name__ == "__main__":
    sys.exit(main())
