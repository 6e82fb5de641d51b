"""The coordinator's tables. A training is the rounds that lead from one release to the next."""

SCHEMA = """
CREATE TABLE IF NOT EXISTS rounds (
    number INTEGER PRIMARY KEY,  -- 0 is the pretrained start. None is used twice
    closed REAL NOT NULL,
    frozen TEXT NOT NULL,
    checkpoint TEXT NOT NULL,
    validation TEXT,
    undone INTEGER NOT NULL DEFAULT 0  -- by a rollback
);
CREATE TABLE IF NOT EXISTS contributions (
    round INTEGER NOT NULL,
    site TEXT NOT NULL,
    tag_serial INTEGER NOT NULL,
    delta TEXT NOT NULL,
    PRIMARY KEY (round, site)
);
CREATE INDEX IF NOT EXISTS contributions_by_site ON contributions (site, round);
CREATE TABLE IF NOT EXISTS kept (  -- updates since the last release, which can be taken back
    site TEXT NOT NULL,
    round INTEGER NOT NULL,
    lean REAL NOT NULL,
    share REAL NOT NULL,
    delta TEXT NOT NULL
);
CREATE TABLE IF NOT EXISTS trainings (
    round INTEGER PRIMARY KEY,  -- its last
    first INTEGER NOT NULL,
    parent INTEGER NOT NULL,  -- the round whose model it started from
    ended REAL NOT NULL,
    checkpoint TEXT,  -- where the next one starts, until it is pruned
    retracted TEXT NOT NULL,  -- a JSON list of sites
    release TEXT,
    failure TEXT,
    undone INTEGER NOT NULL DEFAULT 0
);
CREATE TABLE IF NOT EXISTS wishes (round INTEGER PRIMARY KEY);  -- for a training after this round
CREATE TABLE IF NOT EXISTS tags (
    site TEXT NOT NULL,
    serial INTEGER NOT NULL,
    dataset TEXT NOT NULL,
    shown INTEGER NOT NULL,  -- after this round
    images INTEGER NOT NULL,
    expires REAL NOT NULL,
    PRIMARY KEY (site, serial)
);
CREATE TABLE IF NOT EXISTS contacts (site TEXT PRIMARY KEY, time REAL NOT NULL);  -- its last
CREATE TABLE IF NOT EXISTS lists (signer TEXT PRIMARY KEY, serial INTEGER NOT NULL);
-- Revocations only add up, so a list from a restored signer cannot lift one.
CREATE TABLE IF NOT EXISTS revoked_tags (site TEXT PRIMARY KEY, up_to INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS revoked_sites (
    site TEXT PRIMARY KEY,
    rollback INTEGER NOT NULL  -- 0 not asked for, 1 asked for, 2 done
);
CREATE TABLE IF NOT EXISTS refusals (
    id INTEGER PRIMARY KEY,
    time REAL NOT NULL,
    site TEXT NOT NULL,
    round INTEGER NOT NULL,
    reason TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS refusals_by_site ON refusals (site, id);
CREATE TABLE IF NOT EXISTS conduct (
    id INTEGER PRIMARY KEY,
    site TEXT NOT NULL,
    round INTEGER NOT NULL,
    suspicion REAL NOT NULL,
    lean REAL,
    reason TEXT NOT NULL,
    time REAL NOT NULL
);
CREATE INDEX IF NOT EXISTS conduct_by_site ON conduct (site, id)
"""
