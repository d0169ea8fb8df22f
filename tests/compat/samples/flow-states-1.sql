CREATE TABLE flow_states (
    id INTEGER PRIMARY KEY AUTOINCREMENT, flow_uuid TEXT NOT NULL, method_name TEXT NOT NULL,
    timestamp DATETIME NOT NULL, state_json TEXT NOT NULL);
INSERT INTO flow_states VALUES
    (1, 'sample', 'add', '2026-01-01T00:00:00+00:00', '{"id": "sample", "count": 6}'),
    (2, 'sample', 'add', '2026-01-01T00:00:01+00:00', '{"id": "sample", "count": 7}');
PRAGMA user_version = 1;
