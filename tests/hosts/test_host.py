"""The servers at the far end of the network tests. It runs in a network namespace of its own.

Usage: test_host.py FOLDER. That holds the certificate, and gets the files served and a log.
"""

import contextlib
import http.server
import socket
import socketserver
import ssl
import sys
import threading
import time
from pathlib import Path
from urllib.parse import unquote

import packages

FOLDER = Path(sys.argv[1])
IP_FREEBIND = 15


def log(line):
    with (FOLDER / "log").open("a") as file:
        print(line, file=file)


class Web(http.server.SimpleHTTPRequestHandler):
    def __init__(self, *arguments):
        super().__init__(*arguments, directory=FOLDER / "www")

    def log_message(self, *_):
        pass

    def start(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def do_GET(self):
        log(f"http {self.headers['Host']} {self.path}")
        verb, _, rest = self.path[1:].partition("/")
        with contextlib.suppress(ConnectionError):
            if verb == "status":
                self.start(int(rest), Content_Length=0)
            elif verb == "kept":
                self.start(200, Content_Length=0, Connection="keep-alive")
            elif verb == "redirect":
                self.start(302, Location=unquote(rest), Content_Length=0)
            elif verb == "short":
                self.start(200, Content_Length=9 << 20)
                self.wfile.write(bytes(5 << 20))
            elif verb == "trickle":
                self.start(200)
                while True:
                    self.wfile.write(b"a")
                    time.sleep(1)
            elif verb == "mib":
                self.start(200)
                for _ in range(int(rest)):
                    self.wfile.write(bytes(1 << 20))
            else:
                super().do_GET()


class Echo(socketserver.BaseRequestHandler):
    """Speaks first, as SSH and SMTP do, and has a last word after the client's end of file."""

    def handle(self):
        log("echo opened")
        with contextlib.suppress(ConnectionError):
            self.request.sendall(b"ready\n")
            while data := self.request.recv(65536):
                self.request.sendall(data)
            self.request.sendall(b"bye\n")
        log("echo closed")


class Sink(socketserver.StreamRequestHandler):
    def handle(self):
        time.sleep(0.3)
        log(f"received {len(self.rfile.read())}")


class Names(socketserver.BaseRequestHandler):
    """Knows pair.test and all under many.test, ignores all under silent.test, denies the rest."""

    def handle(self):
        query, channel = self.request
        log(f"dns {query[12:]!r}")
        if b"\4many\4test\0\0\1" in query or b"\4pair\4test\0\0\1" in query:
            hosts = [10, 11] if b"\4pair" in query else [10]
            start = bytes.fromhex("c00c 0001 0001 00000000 0004")
            records = b"".join(start + bytes([203, 0, 113, host]) for host in hosts)
            head = bytes.fromhex(f"8180 0001 {len(hosts):04x} 0000 0000")
            channel.sendto(query[:2] + head + query[12:] + records, self.client_address)
        elif b"\6silent\4test" not in query:
            code = b"\x80" if b"\4many" in query or b"\4pair" in query else b"\x83"
            channel.sendto(query[:2] + b"\x81" + code + query[4:], self.client_address)


class Tcp(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def handle_error(self, *_):
        pass


class PairedTcp(Tcp):
    """Listens at one address of pair.test, before the interface has that."""

    def server_bind(self):
        self.socket.setsockopt(socket.IPPROTO_IP, IP_FREEBIND, 1)
        super().server_bind()


packages.publish(FOLDER / "www")
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain(FOLDER / "host.pem", FOLDER / "host.key")
secure = Tcp(("", 443), Web)
secure.socket = tls.wrap_socket(secure.socket, server_side=True, do_handshake_on_connect=False)
for server in (
    secure,
    Tcp(("", 80), Web),
    Tcp(("", 7), Echo),
    Tcp(("", 9), Sink),
    PairedTcp(("203.0.113.10", 10), Echo),
    PairedTcp(("203.0.113.11", 11), Echo),
    socketserver.UDPServer(("", 53), Names),
):
    threading.Thread(target=server.serve_forever, daemon=True).start()
log(f"ready {time.time()}")
sys.stdin.read()
