"""Celery over Redis. It tells processes when to look at Postgres, and runs each attempt as a task.

Postgres holds the jobs and decides their order, and every process also polls it. So a lost message costs a second at
most, and a forged one can only make a process look.
"""

from farm.server.bus.app import WEBHOOK_QUEUE, model_queue
from farm.server.bus.consumer import Consumer
from farm.server.bus.sender import Bus

__all__ = ["WEBHOOK_QUEUE", "Bus", "Consumer", "model_queue"]
