"""Real S3 and GCS servers on loopback, behind a relay that a test can watch and cut."""

import contextlib
import os
import select
import socket
import socketserver
import subprocess
import sys
import threading
import time

import psutil

from transformer.storage import bucket

GCS_SERVER = """
import sys, threading
from gcp_storage_emulator.server import create_server
create_server("127.0.0.1", int(sys.argv[1]), in_memory=True, default_bucket="bucket").start()
threading.Event().wait()
"""


def require_only_loopback():
    """Cloud clients and trackers call outside hosts unasked, so they must have no way out."""
    others = [name for name, state in psutil.net_if_stats().items() if state.isup and name != "lo"]
    assert not others, "Run these with `make services`, which takes the network away."


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Relay(socketserver.ThreadingTCPServer):
    """`watch` sees what clients send, and may return an answer of its own. While `is_away`, connections are dropped."""

    daemon_threads, request_queue_size = True, 128

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.port, self.is_away, self.watch = port, False, lambda data: None
        self.address = f"127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Forward(socketserver.BaseRequestHandler):
    def handle(self):
        relay, client = self.server, self.request
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", relay.port)) as server:
            while True:
                source = select.select([client, server], [], [])[0][0]
                data = source.recv(2**20)
                if source is client and (answer := relay.watch(data)):
                    client.sendall(answer)
                    return
                if not data or relay.is_away:
                    return
                (server if source is client else client).sendall(data)


@contextlib.contextmanager
def _serving(*words):
    port = free_port()
    process = subprocess.Popen(
        [sys.executable, *words, str(port)], stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL
    )
    try:
        while process.poll() is None:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.1)
        assert process.poll() is None
        with Relay(port) as relay:
            yield relay
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def buckets():
    """A relay for each scheme. Both have a bucket named "bucket". The settings reach child processes too."""
    require_only_loopback()
    with _serving("-m", "moto.server", "-H", "127.0.0.1", "-p") as s3, _serving("-c", GCS_SERVER) as gs:
        os.environ.update(
            AWS_ENDPOINT_URL=f"http://{s3.address}",
            AWS_EC2_METADATA_DISABLED="true",
            AWS_ACCESS_KEY_ID="made-up",
            AWS_SECRET_ACCESS_KEY="made-up",
            AWS_DEFAULT_REGION="us-east-1",
            AWS_MAX_ATTEMPTS="1",
            STORAGE_EMULATOR_HOST=f"http://{gs.address}",
            TENSORSTORE_GCS_HTTP_URL=f"http://{gs.address}",
            TENSORSTORE_GCS_BACKEND="gcs",
            TENSORSTORE_GCS_HTTP_VERSION="1.1",
            GOOGLE_AUTH_TOKEN_FOR_TESTING="test",
            GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
            NO_GCE_CHECK="true",
            **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), gs.address),
        )
        import gcsfs
        import s3fs

        for file_system in (s3fs.S3FileSystem, gcsfs.GCSFileSystem):  # earlier servers had other ports
            file_system.clear_instance_cache()
        bucket._client.cache_clear()
        s3fs.S3FileSystem(skip_instance_cache=True).mkdir("bucket")
        yield {"s3": s3, "gs": gs}


def default_gcs_client(**options):
    """The class that users get. The settings above choose gcsfs's plain one, which never speaks gRPC."""
    require_only_loopback()
    from gcsfs.extended_gcsfs import ExtendedGcsFileSystem

    return ExtendedGcsFileSystem(use_listings_cache=False, **options)
