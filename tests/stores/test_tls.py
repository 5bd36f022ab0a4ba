import ssl
from datetime import datetime, timedelta, timezone

import pytest
import redis
import valkey
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from flask_idem.stores import MemcachedStore, RedisStore
from tests.support.processes import free_port, wait_until
from tests.support.servers import MemcachedServer, RedisServer
from tests.support.topologies import admin

from .values import ANSWER, CLAIM, RIVAL, finish_soon, succeeds


def certify(server):
    """Put a key, and a certificate for localhost that it signed itself, into the server's folder."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(timezone.utc)
    name = x509.Name.from_rfc4514_string("CN=localhost")
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(days=1), now + timedelta(days=1))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (server.folder / "tls.pem").write_bytes(private + certificate.public_bytes(pem))
    (server.folder / "tls.pem").chmod(0o644)
    return str(server.folder / "tls.pem")


def assert_works(store, name):
    assert store.insert(name, CLAIM, 60) is None
    told = finish_soon(store, name)
    assert (store.insert(name, RIVAL, 60), told) == (ANSWER, [True])


class SecureMemcached(MemcachedServer):
    """TLS on ``tls_port``. The plain port tells when it is ready."""

    def __init__(self):
        super().__init__("-Z", "-o", "ssl_chain_cert=tls.pem,ssl_key=tls.pem")
        self.tls_port = free_port()

    def _command(self):
        return [super()._command()[0], "-l", f"notls:127.0.0.1:{self.port},127.0.0.1:{self.tls_port}", "-U", "0"]


def test_memcached_over_tls_verifies_its_server_and_outlives_a_restart(start_server, open_store, monkeypatch):
    server = SecureMemcached()
    trusted, port = certify(server), server.tls_port
    start_server(server)
    with pytest.raises(ssl.SSLCertVerificationError):
        open_store(f"memcached://localhost:{port}?tls=true").read("a")
    assert_works(MemcachedStore(f"localhost:{port}", tls=ssl.create_default_context(cafile=trusted)), "a")
    monkeypatch.setenv("SSL_CERT_FILE", trusted)
    with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
        open_store(f"memcached://127.0.0.1:{port}?tls=true").read("a")
    store = open_store(f"memcached://localhost:{port}?tls=true")
    assert_works(store, "b")
    server.restart(kill=True)
    assert_works(store, "b")


def test_redis_over_tls_from_a_url_or_the_apps_client(start_server, open_store):
    port = free_port()
    files = ["--tls-cert-file", "tls.pem", "--tls-key-file", "tls.pem"]
    server = RedisServer("--tls-port", str(port), *files, "--tls-auth-clients", "no")
    trusted = certify(server)
    start_server(server)
    with pytest.raises(redis.ConnectionError, match="CERTIFICATE_VERIFY_FAILED"):
        open_store(f"valkeys://localhost:{port}").read("a")
    assert_works(open_store(f"valkeys://localhost:{port}?ssl_ca_certs={trusted}"), "a")
    assert_works(RedisStore(redis.Redis("localhost", port, ssl=True, ssl_ca_certs=trusted)), "b")


@pytest.mark.parametrize("kind", [redis.RedisCluster, valkey.ValkeyCluster])
@pytest.mark.parametrize("from_url", [False, True])
def test_a_cluster_clients_tls_and_login_are_copied(start_server, kind, from_url):
    port = free_port()
    tls = ["--tls-cert-file", "tls.pem", "--tls-key-file", "tls.pem", "--tls-auth-clients", "no"]
    tls += ["--tls-port", str(port), "--tls-cluster", "yes", "--tls-ca-cert-file", "tls.pem"]
    cluster = ["--cluster-enabled", "yes", "--cluster-port", str(free_port()), "--cluster-announce-ip", "127.0.0.1"]
    server = RedisServer(*tls, *cluster)
    options = {"ssl_ca_certs": certify(server), "ssl_check_hostname": False, "username": "app", "password": "secret"}
    control = admin(start_server(server))
    control.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    control.execute_command("ACL", "SETUSER", "app", "on", ">secret", "~*", "+@all")
    wait_until(lambda: succeeds(control.get, "a"), "the cluster")
    control.execute_command("ACL", "SETUSER", "default", "off")
    if from_url:
        scheme = "rediss" if kind is redis.RedisCluster else "valkeys"
        client = kind.from_url(f"{scheme}://127.0.0.1:{port}", **options)
    else:
        client = kind("127.0.0.1", port, ssl=True, **options)
    store = RedisStore(client)
    assert [store.insert("a", value, 60) for value in (CLAIM, RIVAL)] == [None, CLAIM]
    assert list(dict(store.scan(""))) == ["a"]
