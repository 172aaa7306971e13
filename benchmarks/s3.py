"""A real S3 server on loopback, SeaweedFS, and a proxy in front of it that emulates distance and faults."""

import json
import os
import secrets
import socket
import socketserver
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from weakref import WeakSet

import fsspec

HOST = "127.0.0.1"
BUCKET = "data"
_START_S = 120
_SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"

Fault = Literal["throttle", "drop", "short", "stall"] | None


@dataclass(frozen=True)
class Server:
    port: int
    key: str
    secret: str

    def options(self, port: int | None = None) -> dict[str, Any]:
        """`storage_options` that reach it, or a proxy at that port."""
        return {"key": self.key, "secret": self.secret, "endpoint_url": f"http://{HOST}:{port or self.port}"}

    @property
    def files(self) -> Any:
        return fsspec.filesystem("s3", use_listings_cache=False, **self.options())

    def upload(self, path: Path, key: str) -> str:
        """A file or a folder. Returns its URL."""
        local = [file for file in sorted(path.rglob("*")) if file.is_file()] if path.is_dir() else [path]
        keys = [f"{BUCKET}/{key}/{file.relative_to(path)}".removesuffix("/.") for file in local]
        self.files.put([*map(str, local)], keys, batch_size=16)
        return f"s3://{BUCKET}/{key}"


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def seaweedfs() -> Iterator[Server]:
    """It needs `weed` on the PATH."""
    names = [f"{part}.port{more}" for part in ("master", "volume", "filer", "s3") for more in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    server = Server(ports["s3.port"], secrets.token_hex(8), secrets.token_hex(16))
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "wb") as log:
        credentials = [{"accessKey": server.key, "secretKey": server.secret}]
        identity = {
            "name": "benchlib",
            "credentials": credentials,
            "actions": ["Admin", "Read", "Write", "List"],
        }
        Path(folder, "s3.json").write_text(json.dumps({"identities": [identity]}))
        flags = ports | {
            "dir": folder,
            "ip": HOST,
            "ip.bind": HOST,
            "master.telemetry": "false",
            "master.peers": "none",  # so that it waits for no election
            "master.volumeSizeLimitMB": 1000,
            "volume.max": 50,
            "volume.minFreeSpace": "100MiB",
            "filer.localSocket": Path(folder, "filer.sock"),
            "s3.localSocket": Path(folder, "s3.sock"),
            "s3.config": Path(folder, "s3.json"),
            "s3.port.iceberg": 0,
        }
        command = ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
        with subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process:
            try:
                _wait_until_it_stores(server, process, Path(log.name))
                yield server
            finally:
                process.kill()


def _wait_until_it_stores(server: Server, process: "subprocess.Popen[bytes]", log: Path) -> None:
    deadline = time.monotonic() + _START_S
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(Exception), socket.create_connection((HOST, server.port)):
            server.files.makedirs(BUCKET, exist_ok=True)
            server.files.pipe(f"{BUCKET}/ready", b"ready")
            return
        time.sleep(0.2)
    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text(errors='replace')[-2000:]}")


class _Connection(socketserver.BaseRequestHandler):
    server: "Proxy"

    def _answers(self, upstream: socket.socket) -> None:
        with suppress(OSError), ExitStack() as stack:
            stack.callback(self.request.shutdown, socket.SHUT_RDWR)
            out, into = os.pipe()  # bytes go through the kernel alone, so that the proxy takes little CPU
            stack.callback(os.close, out)
            stack.callback(os.close, into)
            while count := os.splice(upstream.fileno(), into, 1 << 20):
                if self._cuts_short:
                    data = os.read(out, count)
                    if (head := data.find(b"\r\n\r\n")) < 0 or len(data) > head + 4:
                        self.request.sendall(data[:-1])
                        return
                    self.request.sendall(data)
                    continue
                while count:
                    count -= os.splice(out, self.request.fileno(), count)

    def handle(self) -> None:
        proxy, self._cuts_short = self.server, False
        with suppress(OSError), socket.create_connection((HOST, proxy.upstream)) as upstream:
            for end in (upstream, self.request):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            (answers := threading.Thread(target=self._answers, args=[upstream], daemon=True)).start()
            try:
                while data := self.request.recv(1 << 16):
                    if data.startswith((b"GET ", b"HEAD ")):
                        fault = proxy.fault_for(data.decode("latin-1"))
                        if fault == "throttle":
                            lines = (
                                f"Retry-After: {proxy.retry_after_s}",
                                f"Content-Length: {len(_SLOW_DOWN)}",
                            )
                            head = "\r\n".join(["HTTP/1.1 503 Slow Down", *lines, "", ""])
                            self.request.sendall(head.encode() + _SLOW_DOWN)
                            continue
                        if fault == "stall":
                            continue
                        if fault == "drop":
                            return
                        self._cuts_short = fault == "short"
                        time.sleep(proxy.latency_s)
                    upstream.sendall(data)
            finally:
                upstream.shutdown(socket.SHUT_RDWR)
                answers.join()


class Proxy(socketserver.ThreadingTCPServer):
    """Holds each request back for `latency_s`. `fault_for` gets its head, and may choose a fault for it."""

    daemon_threads, request_queue_size = True, 1024
    retry_after_s = 0  # that it asks for when it throttles

    def __init__(
        self, upstream: int, latency_s: float = 0.0, fault_for: Callable[[str], Fault] = lambda head: None
    ) -> None:
        super().__init__((HOST, 0), _Connection)
        self.upstream, self.latency_s, self.fault_for = upstream, latency_s, fault_for
        self.port = self.server_address[1]
        self.connections = WeakSet[socket.socket]()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def process_request(self, request: Any, client_address: Any) -> None:
        self.connections.add(request)
        super().process_request(request, client_address)

    def __exit__(self, *exception: Any) -> None:
        self.shutdown()
        self.server_close()
        for connection in list(self.connections):  # clients keep theirs open, and each holds two threads
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
