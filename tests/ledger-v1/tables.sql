CREATE TABLE marks (name TEXT);
CREATE TABLE items (id BIGINT PRIMARY KEY, amount BIGINT);
CREATE TABLE items_copy (id BIGINT, amount BIGINT);
CREATE TABLE events (id BIGINT PRIMARY KEY, name TEXT);
CREATE TABLE events_copy (id BIGINT, name TEXT);
CREATE TABLE readings_seen (id BIGINT);
CREATE TABLE inbox_copy (id BIGINT);
