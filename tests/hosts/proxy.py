"""A company's HTTP proxy, on loopback. It wants a login, and tunnels only to ports 443 and 7.

It alone can resolve `outside.test`, and its error pages quote the request, as Squid's may.

Usage: proxy.py LOG. It ends with its stdin.
"""

import base64
import contextlib
import socket
import socketserver
import sys
import threading
from urllib.parse import urlsplit

LOGIN = b"proxy-authorization: Basic " + base64.b64encode(b"user:p@ss")


def pump(read, to):
    with contextlib.suppress(OSError):
        while data := read(65536):
            to.sendall(data)
        to.shutdown(socket.SHUT_WR)


class Proxy(socketserver.StreamRequestHandler):
    def handle(self):
        first = self.rfile.readline()
        if not first:
            return
        method, target, _ = first.decode().split()
        headers = list(iter(lambda: self.rfile.readline().strip(), b""))
        with open(sys.argv[1], "a") as log:
            print(method, target, file=log)
        if not any(line[:20].lower() + line[20:] == LOGIN for line in headers):
            return self.answer(407)
        url = urlsplit(f"//{target}" if method == "CONNECT" else target)
        if method == "CONNECT" and url.port not in (443, 7):
            return self.answer(403)
        try:
            host = url.hostname.replace("outside.test", "a.test")
            server = socket.create_connection((host, url.port or 80))
        except OSError:
            return self.answer(503, b"\n".join(headers).decode())
        if method == "CONNECT":
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        else:
            kept = [line for line in headers if not line.lower().startswith(b"proxy-")]
            server.sendall(b"\r\n".join([f"{method} {url.path} HTTP/1.1".encode(), *kept, b"\r\n"]))
        threading.Thread(target=pump, args=(self.rfile.read1, server), daemon=True).start()
        pump(server.recv, self.request)
        with contextlib.suppress(OSError):
            self.request.shutdown(socket.SHUT_RD)

    def answer(self, status, page=""):
        head = f"HTTP/1.1 {status} No\r\nContent-Type: text/html\r\nContent-Length: {len(page)}"
        self.wfile.write(f"{head}\r\n\r\n{page}".encode())


listener = socketserver.ThreadingTCPServer(("127.0.0.1", 3128), Proxy)
listener.daemon_threads = True
threading.Thread(target=listener.serve_forever, daemon=True).start()
sys.stdin.read()
