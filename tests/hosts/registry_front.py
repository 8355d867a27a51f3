"""Stands before a registry on port 5000, and does what that alone does not.

On port 5001 it wants a token, which it gives for user:secret. It spoils the first two answers for
each blob and for a token, and the repository `limited` is over its limit of pulls.

Usage: registry_front.py. It ends with its stdin.
"""

import base64
import collections
import http.client
import http.server
import sys
import threading

LOGIN = "Basic " + base64.b64encode(b"user:secret").decode()
asked = collections.Counter()


class Front(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        given = self.headers["Authorization"]
        if self.path.startswith("/v2/limited/"):
            return self.answer(429)
        if self.path.startswith("/token"):
            asked["token"] += 1
            if asked["token"] <= 2:
                return self.answer([429, 503][asked["token"] - 1])
            return self.answer(200, b'{"token": "t"}') if given == LOGIN else self.answer(401)
        if given != "Bearer t":
            challenge = 'Bearer realm="http://127.0.0.1:5001/token",service="test"'
            return self.answer(401, headers={"WWW-Authenticate": challenge})
        registry = http.client.HTTPConnection("127.0.0.1", 5000)
        registry.request("GET", self.path, headers={"Accept": self.headers["Accept"]})
        response = registry.getresponse()
        body = response.read()
        asked[self.path] += "/blobs/" in self.path
        if asked[self.path] == 1:
            return self.answer(503)
        if asked[self.path] == 2:
            body = body[:-1] + bytes([body[-1] ^ 1])
        return self.answer(response.status, body, response.getheaders())


server = http.server.ThreadingHTTPServer(("127.0.0.1", 5001), Front)
threading.Thread(target=server.serve_forever, daemon=True).start()
sys.stdin.read()
