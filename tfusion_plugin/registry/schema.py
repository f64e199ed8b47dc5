"""The tables of a registry file, and their migration. `docs/registry.md` describes each column."""

APPLICATION_ID, VERSION = b"TFus", 2

VERSION_1_SCHEMA = """
CREATE TABLE settings (key TEXT PRIMARY KEY, value);
CREATE TABLE tracks (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    identity INTEGER NOT NULL, founded INTEGER NOT NULL DEFAULT -1, name TEXT NOT NULL,
    camera TEXT NOT NULL, recording TEXT NOT NULL, tracker TEXT NOT NULL,
    first REAL, last REAL, correction REAL NOT NULL, epoch INTEGER NOT NULL,
    added REAL NOT NULL, aged_from REAL, size INTEGER NOT NULL,
    path TEXT NOT NULL, frame INTEGER NOT NULL, box BLOB NOT NULL,
    features BLOB NOT NULL, digests BLOB NOT NULL
);
CREATE TABLE changes (
    id INTEGER PRIMARY KEY AUTOINCREMENT, at REAL NOT NULL, kind TEXT NOT NULL,
    track INTEGER NOT NULL REFERENCES tracks ON DELETE CASCADE,
    old INTEGER NOT NULL, new INTEGER NOT NULL
);
CREATE INDEX changes_of_track ON changes (track);
CREATE TABLE cache (name TEXT PRIMARY KEY, array BLOB NOT NULL)
"""
"""A new file is created in version 1 and then migrated, like an existing one."""

VERSION_2_MIGRATION = """
ALTER TABLE tracks ADD COLUMN track INTEGER NOT NULL DEFAULT -1;
ALTER TABLE tracks ADD COLUMN cluster INTEGER NOT NULL DEFAULT -1;
ALTER TABLE tracks ADD COLUMN quality REAL NOT NULL DEFAULT 1;
ALTER TABLE tracks ADD COLUMN drift REAL;
ALTER TABLE tracks ADD COLUMN knots BLOB NOT NULL DEFAULT x'';
UPDATE tracks SET track = id, cluster = id;
UPDATE tracks SET cluster = people.first_id
    FROM (SELECT identity, min(id) AS first_id FROM tracks WHERE identity >= 0 GROUP BY 1) AS people
    WHERE tracks.identity = people.identity;
DELETE FROM cache;
PRAGMA user_version = 2
"""
"""In version 2, a row of `tracks` is a tracklet. The cached model is deleted, and refitted."""

VERSION_2_ADDITIONS = """
CREATE TABLE IF NOT EXISTS answers (
    id INTEGER PRIMARY KEY, same INTEGER NOT NULL,
    first INTEGER NOT NULL REFERENCES tracks ON DELETE CASCADE,
    second INTEGER NOT NULL REFERENCES tracks ON DELETE CASCADE
);
CREATE INDEX IF NOT EXISTS answers_of_first ON answers (first);
CREATE INDEX IF NOT EXISTS answers_of_second ON answers (second);
CREATE INDEX IF NOT EXISTS tracks_of_cluster ON tracks (cluster)
"""
"""These are optional in version 2, and are created in a file that lacks them."""
