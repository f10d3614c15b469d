# Opens Postgres and Valkey on loopback, or on WORKER_ADDRESS, for workers on other machines. See docs/workers.md.
# docker compose -f docker-compose.yml -f deploy/compose.invite.yml --profile gpu up -d
services:
  postgres:
    ports: ["${WORKER_ADDRESS:-127.0.0.1}:5432:5432"]
  valkey:
    ports: ["${WORKER_ADDRESS:-127.0.0.1}:6379:6379"]
