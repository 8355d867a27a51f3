"""A web app for a sandbox. Unless the path asks for more, it answers with the request."""

import os
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class App(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if self.headers["Upgrade"]:
            self.start(101, {"Connection": "Upgrade", "Upgrade": self.headers["Upgrade"]})
            while data := self.rfile.read1():
                self.wfile.write(data)
            self.close_connection = True
        elif self.path == "/stream":
            self.start(200, {"Transfer-Encoding": "chunked"})
            self.wfile.write(b"6\r\nfirst\n\r\n")
            while not os.path.exists("go"):
                time.sleep(0.05)
            self.wfile.write(b"5\r\nlast\n\r\n0\r\n\r\n")
        elif self.path == "/redirect":
            self.start(302, {"Location": f"http://{self.headers['Host']}/to", "Content-Length": 0})
        elif self.path == "/garbage":
            self.wfile.write(b"this is not HTTP\r\n\r\n")
        else:
            body = f"{self.requestline}\n{self.headers}".encode()
            self.start(200, {"Content-Length": len(body)})
            self.wfile.write(body)

    def do_PUT(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.start(200, {"Content-Length": len(body)})
        self.wfile.write(body)

    def start(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()


ThreadingHTTPServer.request_queue_size = 256
ThreadingHTTPServer(("127.0.0.1", 8000), App).serve_forever()
