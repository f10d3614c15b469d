"""Recognises a Redis in cluster mode. Celery can't use one, since it waits on several keys in one command."""

import redis
from redis.exceptions import AskError, ClusterCrossSlotError, ClusterDownError

from farm.server.bus.app import REDIS_SECONDS

KEYS_IN_TWO_SLOTS = ("farm.a", "farm.b")
CLUSTER_ERRORS = (ClusterCrossSlotError, ClusterDownError, AskError)
REMEDY = "Point FARM_REDIS_URL at a Redis with cluster mode disabled, or set it to `off`."


def is_cluster(url: str) -> bool:
    """Try a command on two keys. Unlike INFO, it is allowed to an invite, and tells of a cluster behind a proxy.

    A Redis that can't be reached is taken for none.
    """
    try:
        with redis.Redis.from_url(url, socket_timeout=REDIS_SECONDS, socket_connect_timeout=1) as client:
            # A cluster may refuse any other database, in words that don't name the cause.
            client.connection_pool.connection_kwargs["db"] = 0
            client.exists(*KEYS_IN_TWO_SLOTS)
    except (redis.RedisError, ValueError) as error:
        return isinstance(error, CLUSTER_ERRORS)
    return False
