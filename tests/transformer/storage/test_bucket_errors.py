"""Which errors are tried again. The real clients get each answer from a local server."""

import asyncio
import json
import os
import time
import types
import uuid

import pytest
from helpers import python
from servers import Relay, buckets, default_gcs_client

from transformer.storage import bucket, files, lease

pytestmark = [pytest.mark.services, pytest.mark.filterwarnings("ignore:.*does not answer")]


@pytest.fixture(scope="module")
def relays():
    with buckets() as found:
        yield found


@pytest.fixture
def outage(relays, monkeypatch):
    """`begin(answer)` has the servers give that answer until our first pause, however often the clients try."""
    import gcsfs.retry

    state = types.SimpleNamespace(pauses=0)

    def begin(answer, to=b""):
        for relay in relays.values():
            relay.watch = lambda data: answer if data.startswith(to) else None

    def pause(seconds):
        state.pauses += 1
        begin(None)

    state.begin = begin
    monkeypatch.setattr(bucket, "time", types.SimpleNamespace(monotonic=time.monotonic, sleep=pause))
    monkeypatch.setattr(gcsfs.retry, "asyncio", types.SimpleNamespace(sleep=lambda seconds: asyncio.sleep(0)))
    yield state
    begin(None)


def http(status, body=""):
    return f"HTTP/1.1 {status} X\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n{body}".encode()


def s3(status, code):
    return "s3", http(status, f"<Error><Code>{code}</Code><Message>Said {code}</Message></Error>")


def gs(status, message):
    return "gs", http(status, json.dumps({"error": {"code": status, "message": message}}))


def stored(scheme):
    path = files.any_path(f"{scheme}://bucket/{uuid.uuid4().hex}")
    path.write_bytes(b"content")
    return path


@pytest.mark.parametrize(
    ("scheme", "answer"),
    [
        s3(503, "SlowDown"),
        s3(500, "InternalError"),
        s3(400, "RequestTimeout"),
        s3(409, "ConditionalRequestConflict"),
        gs(503, "The credentials service is unavailable"),
        gs(502, "Bad gateway"),
        gs(429, "Too many requests"),
        gs(401, "Invalid Credentials"),
        *((scheme, http(200, "content")[:-3]) for scheme in ("s3", "gs")),
        *((scheme, b"no HTTP\r\n\r\n") for scheme in ("s3", "gs")),
    ],
)
def test_an_error_that_passes_is_outlasted(outage, scheme, answer):
    path = stored(scheme)
    outage.begin(answer)
    assert path.read_range(0, 7) == b"content" and outage.pauses == 1


@pytest.mark.parametrize(
    ("scheme", "answer", "message"),
    [
        (*s3(400, "InvalidArgument"), "failed.*InvalidArgument"),
        (*s3(400, "KMS.DisabledException"), "failed.*KMS"),
        (*s3(501, "NotImplemented"), "failed.*NotImplemented"),
        (*s3(400, "ExpiredToken"), "refused.*ExpiredToken"),
        (*s3(403, "AccessDenied"), "refused.*AccessDenied"),
        (*gs(400, "The name is invalid"), "(?s)failed.*name is invalid"),
        (*gs(400, "Bucket is a requester pays bucket"), "failed.*requester pays"),
        (*gs(416, "Range not satisfiable"), "failed.*Range"),
        (*gs(401, "Anonymous caller"), "refused.*Anonymous"),
        (*gs(403, "Billing is disabled"), "(?s)refused.*Billing"),
    ],
)
def test_an_error_that_stays_stops_at_once(outage, scheme, answer, message):
    path = stored(scheme)
    outage.begin(answer)
    with pytest.raises(OSError, match=message) as caught:
        path.read_range(0, 7)
    assert outage.pauses == 0 and isinstance(caught.value, PermissionError) == ("refused" in message)


def test_patience_has_an_end_and_a_silent_new_bucket_gets_none(outage, monkeypatch):
    path = stored("s3")
    monkeypatch.setattr(bucket, "PATIENCE", 0)
    outage.begin(s3(500, "InternalError")[1])
    with pytest.raises(OSError, match="cannot be reached"):
        path.read_bytes()
    monkeypatch.setattr(bucket, "_reached", set())
    assert files.any_path(path).read_bytes() == b"content" and outage.pauses == 1
    bucket._reached.clear()
    outage.begin(b"no HTTP\r\n\r\n")
    with pytest.raises(OSError, match="cannot be reached"):
        files.any_path(path)


@pytest.mark.parametrize(("scheme", "answer"), [s3(412, "PreconditionFailed"), ("s3", http(412)), gs(412, "Not met")])
def test_a_failed_condition_means_that_a_rival_was_first(outage, scheme, answer):
    path = files.any_path(f"{scheme}://bucket/{uuid.uuid4().hex}")
    outage.begin(answer, to=(b"PUT", b"POST"))
    with pytest.raises(FileExistsError):
        path.write_bytes(b"mine", exclusive=True)
    with pytest.raises(ValueError, match="taken"), lease.hold(path, "taken"):
        pass
    assert outage.pauses == 0


@pytest.mark.parametrize("is_revoked", [False, True])
def test_a_token_that_cannot_be_refreshed(outage, relays, monkeypatch, is_revoked):
    from google.oauth2.credentials import Credentials

    def token_server(data):
        if not data.startswith(b"POST /token"):
            return None
        if is_revoked:
            return http(400, json.dumps({"error": "invalid_grant"}))
        return http(200, json.dumps({"access_token": "new", "expires_in": 3600})) if outage.pauses else http(502, "<p>")

    path = stored("gs")
    with Relay(relays["gs"].port) as tokens:
        tokens.watch = token_server
        made_up = dict.fromkeys(("refresh_token", "client_id", "client_secret"), "made-up")
        client = default_gcs_client(token=Credentials(None, token_uri=f"http://{tokens.address}/token", **made_up))
        monkeypatch.setattr(bucket, "_client", lambda scheme: client)
        if is_revoked:
            with pytest.raises(PermissionError, match="invalid_grant"):
                path.read_bytes()
        else:
            assert path.read_bytes() == b"content"
        tokens.shutdown()
    assert outage.pauses == (0 if is_revoked else 1)


def test_errors_of_the_default_clients_grpc_calls(outage):
    """No local server speaks that protocol, so these are raised in its place."""
    from google.api_core import exceptions

    path, away = stored("gs"), exceptions.ServiceUnavailable("away")
    errors = [exceptions.PermissionDenied("denied"), exceptions.RetryError("Timeout of 60s exceeded", away)]
    errors[1].__cause__ = away

    def request(client):
        raise errors.pop()

    with pytest.raises(PermissionError, match="denied"):
        path._ask(request)
    assert outage.pauses == 1


def test_the_class_that_we_test_as_the_default_is_the_default(relays):
    unset = {name: value for name, value in os.environ.items() if not name.startswith("GCSFS_")}
    found = python("import fsspec; print(fsspec.get_filesystem_class('gs').__name__)", env=unset)  # it makes no client
    assert found == type(default_gcs_client()).__name__
