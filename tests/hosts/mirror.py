"""Serves a folder on port 8000 of loopback, as a mirror and as apt's proxy.

It breaks off its first answer for each archive. Every InRelease is the one beside this file.
Usage: mirror.py FOLDER. It ends with its stdin.
"""

from __future__ import annotations

import http.server
import pathlib
import sys
import threading

asked: set[str] = set()


class Mirror(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass

    def do_GET(self) -> None:
        path = pathlib.Path(sys.argv[1] + self.path)
        if path.name == "InRelease":
            path = pathlib.Path(__file__).with_name("InRelease")
        if not path.is_file():
            return self.send_error(404)
        body = path.read_bytes()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        breaks = path.suffix in (".bz2", ".zstd") and self.path not in asked
        asked.add(self.path)
        self.wfile.write(body[:10] if breaks else body)


server = http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Mirror)
threading.Thread(target=server.serve_forever, daemon=True).start()
sys.stdin.read()
