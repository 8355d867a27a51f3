"""Takes the agent's place as a guest's PID 1, and tells the lie that each command names.

It shares no code with the daemon, so it also pins version 2 of their protocol.
"""

import json
import os
import struct
import sys
import zlib

HEADER = struct.Struct("<BBIQI")
MORE, BUSY = 1, 2
PAYLOAD = 64 << 10


def frame(session, number, payload, flags=0, length=None):
    fields = HEADER.pack(0xC5, flags, len(payload) if length is None else length, session, number)
    return fields + struct.pack("<I", zlib.crc32(fields + payload)) + payload


def send(data):
    view = memoryview(data)
    while view:
        view = view[os.write(1, view) :]


def answer(session, number, value, body=b"", kind="Ok"):
    head = json.dumps({kind: value}, separators=(",", ":")).encode()
    message = struct.pack("<I", len(head)) + head + body
    for start in range(0, len(message), PAYLOAD):
        flags = MORE if start + PAYLOAD < len(message) else 0
        send(frame(session, number, message[start : start + PAYLOAD], flags))


def requests():
    read = sys.stdin.buffer.read
    while True:
        if read(1) == b"\xc5":
            _, _, length, session, number = HEADER.unpack(b"\xc5" + read(HEADER.size - 1))
            payload = read(4 + length)[4:]
            yield session, number, json.loads(payload[4 : 4 + struct.unpack_from("<I", payload)[0]])


def forever(data):
    while True:
        send(data)


def lie(name, session, number):
    def report(**fields):
        answer(session, number, {"status": "ok", **fields})

    {
        "truth": lambda: report(stdout="honest", exit_code=0),
        "huge frame": lambda: send(frame(session, number, bytes(PAYLOAD), length=0xFFFFFFFF)),
        "noise": lambda: forever(os.urandom(PAYLOAD)),
        "bad checksum": lambda: send(frame(session, number, b"ab")[:-1] + b"c"),
        "other session": lambda: send(frame(session ^ 1, number, b"ab")),
        "wrong ids": lambda: forever(frame(session, number ^ 1 << 31, bytes(PAYLOAD), BUSY)),
        "empty frames": lambda: forever(frame(session, number, b"", MORE | BUSY) * 3000),
        "endless answer": lambda: forever(frame(session, number, bytes(PAYLOAD), MORE | BUSY)),
        "silence": lambda: None,
        "wrong type": lambda: answer(session, number, 7),
        "twice": lambda: [report(stdout=text) for text in ("honest", "again")],
        "many notes": lambda: report(notes=[""] * 3_000_000),
        "long output": lambda: report(stdout='"' * (5 << 20)),
        "long refusal": lambda: answer(
            session, number, {"kind": "invalid", "message": "\0" * (1 << 20)}, kind="Err"
        ),
        "host paths": lambda: report(images=["/etc/shadow", "../../records.db"]),
        "exit": lambda: os._exit(0),
    }[name]()


for session, number, request in requests():
    verb, fields = (request, None) if isinstance(request, str) else next(iter(request.items()))
    if verb == "hello":
        answer(session, number, {"version": 2})
    elif verb == "run":
        lie(fields["job"]["work"]["command"]["line"], session, number)
    elif verb in ("get", "pull"):
        answer(session, number, None, bytes(1 << 20))
    elif verb == "list":
        entry = {"name": "", "path": "", "kind": "file", "size": 0}
        listing = {"path": "/", "kind": "directory", "entries": [entry] * 5000, "truncated": False}
        answer(session, number, listing)
    elif verb in ("jobs", "freeze"):
        answer(session, number, [{"id": "j", "summary": "s" * (1 << 20), "status": "running"}])
    else:
        answer(session, number, None)
