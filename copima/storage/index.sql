-- A cache of the files, rebuilt from them when it is lost or stale.

CREATE TABLE IF NOT EXISTS streams (
    id INTEGER PRIMARY KEY,
    area TEXT NOT NULL,
    resource TEXT NOT NULL,
    -- The file that the rows in `records` describe, and its st_ctime_ns when that was last known to be true.
    size INTEGER NOT NULL DEFAULT 0,
    checksum TEXT NOT NULL DEFAULT '0',
    changed_at INTEGER NOT NULL DEFAULT 0,
    -- A stored record was dropped by a hook, and is still in the file.
    has_dropped_lines INTEGER NOT NULL DEFAULT 0,
    UNIQUE (area, resource)
);

CREATE TABLE IF NOT EXISTS records (
    stream INTEGER NOT NULL,
    key TEXT NOT NULL,
    parent TEXT,                  -- the key of the record that contains it, or a commit's parents
    hash INTEGER,                 -- of its line; NULL if a hook dropped it
    volatile_hash INTEGER,
    position INTEGER,             -- the byte offset of its latest line; NULL if it has none
    crawl INTEGER NOT NULL,       -- the last crawl that returned it
    returned_by INTEGER NOT NULL, -- the views that have ever returned it, as bits
    owned_by INTEGER NOT NULL,    -- the views that have returned exactly the stored version
    PRIMARY KEY (stream, key)
) WITHOUT ROWID;

CREATE TABLE IF NOT EXISTS user_references (
    stream INTEGER NOT NULL,
    user INTEGER NOT NULL,
    username TEXT,
    PRIMARY KEY (stream, user)
) WITHOUT ROWID;

-- The parents for which a per-parent endpoint was fetched to its end, with a hash of the parent at that time.
CREATE TABLE IF NOT EXISTS fetched_parents (
    stream INTEGER NOT NULL,
    parent TEXT NOT NULL,
    hash INTEGER NOT NULL,
    PRIMARY KEY (stream, parent)
) WITHOUT ROWID;

-- The working data of unfinished crawls. If it is lost, a crawl starts again.

CREATE TABLE IF NOT EXISTS attempts (
    area TEXT NOT NULL,
    resource TEXT NOT NULL,
    crawl INTEGER NOT NULL,
    is_open INTEGER NOT NULL,
    body BLOB NOT NULL,
    PRIMARY KEY (area, resource)
) WITHOUT ROWID;

CREATE TABLE IF NOT EXISTS crawl_gaps (
    area TEXT NOT NULL,
    resource TEXT NOT NULL,
    key TEXT NOT NULL,
    detail TEXT NOT NULL,
    reason TEXT NOT NULL,
    code TEXT,
    crawl INTEGER NOT NULL,
    PRIMARY KEY (crawl, area, resource, key, detail)
) WITHOUT ROWID;

-- The areas in a crawl's scope, with their real paths.
CREATE TABLE IF NOT EXISTS discovered_areas (crawl INTEGER NOT NULL, body BLOB NOT NULL);
