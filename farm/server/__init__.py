"""What the API, the workers and the keeper share: Postgres, the bucket and the Celery bus."""
