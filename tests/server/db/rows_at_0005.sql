-- What the release of revision 0005 added to the rows of revision 0001, in every table that was new.
INSERT INTO sessions VALUES ('digest', 'cookie', 'key_old', now() + interval '1 day');
INSERT INTO invites (id, name, redis_sha256) VALUES ('farm_invite_old', 'studio', 'digest');
INSERT INTO commands (id, account_id, worker, action) VALUES ('command_old', 1, 'old', 'drain');
INSERT INTO timings VALUES ('demo', '', '{0.5,0.25}', 0.25);
INSERT INTO usage (account_id, model, gpu_seconds, succeeded, folded) VALUES (1, 'demo', 1.5, 1, true);

INSERT INTO objects (key, sha256, bytes) VALUES ('manifest', 'of the manifest', 100), ('weights', 'of the weights', 4);
INSERT INTO holds VALUES ('manifest', 'weights');
INSERT INTO loras (name, key, bundle, experts, bytes, pinned) VALUES ('style', 'manifest', 'bundle', '{}', 4, true);

INSERT INTO jobs (id, account_id, model, shape, request, priority, not_before, work)
VALUES ('job_waiting', 1, 'own', '', '$REQUEST', 0, '9000-01-01 00:00+00', 2.5);
INSERT INTO waits (job_id, position, name, source_id) VALUES ('job_waiting', 0, 'video', 'job_running');

INSERT INTO batch_webhooks VALUES ('batch_old', 1, 'http://127.0.0.1/hook', true);
INSERT INTO deliveries (id, account_id, subject, type, url, lanes, record, status, due_at) VALUES
    ('msg_batch', 1, 'batch_old', 'batch.finished', 'http://127.0.0.1/hook',
     '{1,"1 127.0.0.1","1 127.0.0.1 /hook"}', '{}', 'delivered', NULL);
