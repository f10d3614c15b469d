-- Rows in every table of revision 0001, as its release wrote them. $REQUEST stands for a job's request.
INSERT INTO accounts (name, link_secret, webhook_secret) VALUES ('admin', 'a', 'b');
INSERT INTO keys (id, account_id, sha256, hint, admin) VALUES ('key_old', 1, 'digest', 'hint', false);
INSERT INTO models (name, source, options, preset, version) VALUES
    ('demo', 'builtin:demo', '{}', true, 1),
    ('own', '/models/own', '{"fps": 12}', false, 3);
INSERT INTO workers VALUES ('old', 'rendering', 'cpu', 0, 'demo', '[]', '{}', '{}', now());

INSERT INTO jobs (id, account_id, batch_id, model, shape, request, priority, status, attempt, lease_until, finished_at)
VALUES
    ('job_done', 1, 'batch_old', 'demo', '', '$REQUEST', 0, 'succeeded', 1, NULL, now()),
    ('job_queued', 1, 'batch_old', 'demo', '', '$REQUEST', 0, 'queued', 0, NULL, NULL),
    ('job_running', 1, NULL, 'demo', '', '$REQUEST', 0, 'running', 1, now(), NULL);
INSERT INTO attempts (job_id, number, worker, checkpoint_before, finished_at, outcome) VALUES
    ('job_done', 1, 'old', 0, now(), 'succeeded'),
    ('job_running', 1, 'old', 0, NULL, NULL);
INSERT INTO idempotency_keys VALUES (1, 'for the batch', 'digest', 'job_done'), (1, 'for one', 'digest', 'job_running');

INSERT INTO objects (key, sweep_at) VALUES ('held', now()), ('stray', now()), ('output', NULL), ('upload', NULL);
INSERT INTO artifacts VALUES
    ('job_queued', 'input', 0, 0, 'held', '{}'),
    ('job_done', 'output', 0, 0, 'output', '{"content_type": "video/mp4", "bytes": 4, "sha256": "digest"}');
INSERT INTO files VALUES ('file_old', 1, 'upload', 4, NULL);

INSERT INTO deliveries (id, account_id, job_id, subject, type, url, lanes, record) VALUES
    ('msg_job', 1, 'job_done', 'job_done', 'job.succeeded', 'http://127.0.0.1/hook',
     '{1,"1 127.0.0.1","1 127.0.0.1 /hook"}', '{"z": 1.0, "a": 2}');
