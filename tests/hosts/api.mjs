// An API that wants a token, over HTTP/1.1 and HTTP/2, and that quotes it back in many ways.
// Usage: api.mjs FOLDER. That has the certificate, the files served, and the token that is wanted.

import { createHash } from "node:crypto";
import { appendFileSync, readFileSync } from "node:fs";
import { createServer } from "node:http";
import { createSecureServer } from "node:http2";
import { brotliCompressSync, gzipSync } from "node:zlib";

const folder = process.argv[2];
const read = (name) => readFileSync(`${folder}/${name}`);
const log = (line) => appendFileSync(`${folder}/log`, `${line}\n`);

function tokenOf(request) {
  const [scheme, text = ""] = (request.headers.authorization ?? "").split(" ");
  return scheme === "Basic" ? Buffer.from(text, "base64").toString().split(":")[1] : text;
}

function answer(request, reply) {
  const [, verb, ...rest] = request.url.split("?")[0].split("/");
  const header = request.headers.authorization ?? "";
  if (verb === "open") return reply.end("open\n");
  if (verb === "stored") return reply.end(`${read("token")}\n`);
  if (verb === "asked") {
    const names = ["te", "range", "if-range", "request-range"].filter((it) => request.headers[it]);
    return reply.end(`${names.map((it) => `${it}=${request.headers[it]}`)}\n`);
  }
  log(`api ${request.headers.host ?? request.authority} ${verb} ${tokenOf(request)}`);
  if (tokenOf(request) !== read("token").toString()) {
    return reply.writeHead(401, { "www-authenticate": 'Basic realm="api"' }).end("unauthorized\n");
  }
  if (verb === "version") return reply.end(`${request.httpVersion}\n`);
  if (verb === "echo") return reply.writeHead(200, { "x-echo": header }).end(`${header}\n`);
  if (verb === "gzip")
    return reply.writeHead(200, { "content-encoding": verb }).end(gzipSync(header));
  if (verb === "br") {
    return reply.writeHead(200, { "content-encoding": verb }).end(brotliCompressSync(header));
  }
  if (verb === "coded") {
    return reply.writeHead(200, { "transfer-encoding": "gzip, chunked" }).end(gzipSync(header));
  }
  if (verb === "redirect") {
    return reply.writeHead(302, { location: `https://b.test:8443/${tokenOf(request)}` }).end();
  }
  if (verb === "events") return reply.writeHead(200).write("data: first\n\n");
  if (verb === "count") {
    let bytes = 0;
    request.on("data", (part) => {
      bytes += part.length;
    });
    return request.on("end", () => reply.end(`${bytes}\n`));
  }
  const path = ["www", verb, ...rest].join("/");
  if (path.endsWith("pip/greeter/")) {
    const link = '<a href="greeter-1.0-py3-none-any.whl">greeter</a>';
    return reply.writeHead(200, { "content-type": "text/html" }).end(link);
  }
  try {
    const isIndex = path.endsWith("npm/greeter");
    reply.end(isIndex ? read(path).toString().replace("a.test", "a.test:8443") : read(path));
  } catch {
    reply.writeHead(404).end();
  }
}

// Sends the header back in two frames, and closes.
function upgrade(request, socket) {
  const key = `${request.headers["sec-websocket-key"]}258EAFA5-E914-47DA-95CA-C5AB0DC85B11`;
  const accept = createHash("sha1").update(key).digest("base64");
  socket.write(`HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n`);
  socket.write(`Connection: Upgrade\r\nSec-WebSocket-Accept: ${accept}\r\n\r\n`);
  const frame = (first, text) => Buffer.from([first, text.length, ...Buffer.from(text)]);
  const text = `${tokenOf(request) === read("token").toString()} ${request.headers.authorization}`;
  socket.once("data", () => {
    socket.write(frame(0x01, text.slice(0, 20)));
    socket.end(Buffer.concat([frame(0x80, text.slice(20)), frame(0x88, "")]));
  });
  socket.on("error", () => {});
}

const tls = { key: read("host.key"), cert: read("host.pem"), allowHTTP1: true };
createServer(answer).listen(8080);
createSecureServer(tls, answer)
  .on("upgrade", upgrade)
  .listen(8443, () => log("api ready"));
process.stdin.on("end", () => process.exit()).resume();
