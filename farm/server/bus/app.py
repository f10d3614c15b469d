"""The Celery app's settings, and the names of its tasks, queues and broadcasts."""

from celery import Celery
from kombu import Exchange, Queue

JOB_QUEUED = "farm.job_queued"
"""(job_id), on its model's queue. A worker with room then claims whichever job Postgres says is next."""
RUN_ATTEMPT = "farm.run_attempt"
"""(job_id, attempt), on the queue of the worker that claimed the job. It lasts as long as the attempt."""
SEND_WEBHOOKS = "farm.send_webhooks"
"""No arguments, on WEBHOOK_QUEUE. A keeper then looks at the outbox."""
QUEUES_CHANGED = "farm.queues_changed"
"""No arguments, on a process's own queue. It does nothing but end the wait on the queues that the process had."""

RECHECK_LEASES = "recheck_leases"
LOOK_FOR_WORK = "look_for_work"

WEBHOOK_QUEUE = "farm.webhooks"
CONTROL_EXCHANGE = "farm"
EVENT_EXCHANGE = "farm.events"

REDIS_SECONDS = 3
"""The deadline of each call to Redis, and how often a connection that only listens is checked."""
NODE_QUEUE_SECONDS = 60
"""How long Redis keeps the messages of a process that has gone."""


def model_queue(model: str) -> str:
    return f"farm.model.{model}"


def node_name(process: str) -> str:
    """Name a worker or a keeper as Celery's tools show it."""
    return f"farm@{process}"


def node_queue_name(process: str) -> str:
    return f"farm.node.{process}"


def node_queue(process: str) -> Queue:
    """Describe the queue that one process alone consumes."""
    name = node_queue_name(process)
    return Queue(name, Exchange(name), routing_key=name, expires=NODE_QUEUE_SECONDS)


def make_app(redis_url: str) -> Celery:
    """Every name in Redis is the farm's own, so other Celery apps can share the server."""
    app = Celery("farm", set_as_current=False)
    app.conf.update(
        # These two, since another program's CELERY_BROKER_URL would win over `broker_url`.
        broker_read_url=redis_url,
        broker_write_url=redis_url,
        # Left to itself, kombu checks no certificate.
        broker_use_ssl={"ssl_cert_reqs": "required"} if redis_url.startswith("rediss:") else False,
        broker_transport_options={
            "socket_timeout": REDIS_SECONDS,
            "socket_connect_timeout": 1,
            "health_check_interval": REDIS_SECONDS,
            "max_retries": 0,
            "ack_emulation": False,  # it keeps messages under keys that every Celery app on that Redis shares
        },
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_channel_error_retry=True,
        control_exchange=CONTROL_EXCHANGE,
        event_exchange=EVENT_EXCHANGE,
        event_queue_prefix=EVENT_EXCHANGE,
        task_default_queue="farm.unrouted",
        task_ignore_result=True,
        task_publish_retry=False,
        worker_prefetch_multiplier=1,
        worker_send_task_events=True,
        worker_enable_prefetch_count_reduction=False,
        worker_cancel_long_running_tasks_on_connection_loss=False,
    )
    return app
