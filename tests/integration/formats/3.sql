-- Records as format 3 writes them: a hibernated sandbox, its snapshot, and the token "example".
PRAGMA user_version = 3;
CREATE TABLE sandboxes (
        id       TEXT PRIMARY KEY,
        owner    TEXT NOT NULL,
        name     TEXT,
        ended_at INTEGER,
        record   TEXT NOT NULL
    ) STRICT;
INSERT INTO "sandboxes" VALUES('sbx-efd29efc34d8','uid:0','kept',NULL,'{"id":"sbx-efd29efc34d8","owner":"uid:0","name":"kept","metadata":{"a":"b"},"image":"python","image_digest":"86b405c80fad831d41a2f89a93b46116bf43399670a6075dc896c7a4bfabf7bb","agent_digest":"98119d94e6a3b8b17ca70a208ad49f89cf6c594a09eff52b76595559badb04cb","runsc":{"digest":"00000000000000000000000000000003","version":"runsc version 0.0~20240729.0","directfs":true,"sized_overlay":false},"languages":["python","bash","c","cpp"],"cpus":2.0,"memory_mb":2048,"disk_mb":10240,"network":"allowlist","allow_hosts":["*.example.com:443"],"linked":true,"created_at":"2026-12-25T12:37:17.192947605Z","deadline":null,"last_used":"2100-01-01T00:00:00Z","ending":null,"instance":null,"checkpoint":{"id":"ab2ea141e5c9750620d0","at":"2026-12-25T12:37:17.597378186Z","size":3146776,"hash":"9c610a8256c11c575e9c7f35cd09fb31","memory_bytes":20475904,"disk_bytes":12288,"jobs":[{"id":"job-154bb23fb4","summary":"cat","status":"running"}]},"at_work":false,"setback":null,"ports":{"80":20157},"cpu_seconds":0.534950889}');
CREATE TABLE snapshots (
        id     TEXT PRIMARY KEY,
        record TEXT NOT NULL
    ) STRICT;
INSERT INTO "snapshots" VALUES('snap-b78fb569962a','{"id":"snap-b78fb569962a","owner":"uid:0","name":"saved","sandbox":"sbx-efd29efc34d8","created_at":"2026-12-25T12:37:17.528122603Z","expires_at":"2100-01-01T00:00:00Z","machine":{"image":"python","image_digest":"86b405c80fad831d41a2f89a93b46116bf43399670a6075dc896c7a4bfabf7bb","agent_digest":"98119d94e6a3b8b17ca70a208ad49f89cf6c594a09eff52b76595559badb04cb","runsc":{"digest":"00000000000000000000000000000003","version":"runsc version 0.0~20240729.0","directfs":true,"sized_overlay":false},"languages":["python","bash","c","cpp"],"cpus":2.0,"memory_mb":2048,"disk_mb":10240,"network":"allowlist","allow_hosts":["*.example.com:443"],"linked":true},"checkpoint":{"id":"d61e7902517949ce9a96","at":"2026-12-25T12:37:17.334126806Z","size":3644914,"hash":"9c610a8256c11c575e9c7f35cd09fb31","memory_bytes":17850368,"disk_bytes":12288,"jobs":[{"id":"job-154bb23fb4","summary":"cat","status":"running"}]}}');
CREATE TABLE tokens (
        name   TEXT PRIMARY KEY,
        record TEXT NOT NULL
    ) STRICT;
INSERT INTO "tokens" VALUES('alice','{"name":"alice","hash":"50d858e0985ecc7f60418aaf0cc5ab587f42c2570a884095a9e8ccacd0f6545c","key":"example","created_at":"2026-12-25T12:37:17.885891262Z"}');
CREATE INDEX sandboxes_by_name ON sandboxes (owner, name);
CREATE INDEX sandboxes_by_end ON sandboxes (ended_at);
