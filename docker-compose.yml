# ./deploy/make-env
# docker compose --profile all-gpus up -d                 one container for all GPUs, so idle ones help with a job
# docker compose --profile gpu up -d --scale worker=2     one container for each GPU
# docker compose --profile cpu up -d                      no GPU
name: diffusion-farm

x-settings: &settings
  FARM_DATABASE_URL: postgresql://farm:${POSTGRES_PASSWORD:?run ./deploy/make-env}@postgres:5432/farm
  FARM_REDIS_URL: redis://:${VALKEY_PASSWORD:?run ./deploy/make-env}@valkey:6379/0
  FARM_S3_ENDPOINT: http://s3:3900
  FARM_S3_PUBLIC_ENDPOINT: ${FARM_S3_PUBLIC_ENDPOINT:-http://127.0.0.1:3900}
  FARM_S3_REGION: garage
  FARM_S3_BUCKET: farm
  FARM_S3_ACCESS_KEY: ${FARM_S3_ACCESS_KEY:?run ./deploy/make-env}
  FARM_S3_SECRET_KEY: ${FARM_S3_SECRET_KEY:?run ./deploy/make-env}
  FARM_PUBLIC_URL: ${FARM_URL:-http://127.0.0.1:8700}
  FARM_OUTBOUND_ALLOW: ${FARM_OUTBOUND_ALLOW:-}
  FARM_RETENTION_DAYS: ${FARM_RETENTION_DAYS:-}
  FARM_DEFAULT_MODEL: ${FARM_DEFAULT_MODEL:-}
  FARM_TARGET_BACKLOG_SECONDS: ${FARM_TARGET_BACKLOG_SECONDS:-}

# For making and revoking the S3 keys of invited workers.
x-garage-admin: &garage-admin
  FARM_GARAGE_ADMIN_URL: http://s3:3903
  FARM_GARAGE_ADMIN_TOKEN: ${GARAGE_ADMIN_TOKEN:?run ./deploy/make-env}

x-server: &server
  build: { context: ., target: server }
  init: true
  environment: *settings

x-role: &role
  restart: unless-stopped
  depends_on:
    migrate: { condition: service_completed_successfully }
    bucket: { condition: service_completed_successfully }
    valkey: { condition: service_healthy }

x-often: &often
  interval: 5s
  timeout: 5s
  retries: 12

x-alive: &alive
  <<: *often
  test: [CMD-SHELL, 'test -n "$$(find "$$FARM_ALIVE_FILE" -mmin -1)"']
  start_period: 60s

x-worker: &worker
  <<: *role
  build: { context: ., target: worker }
  init: true
  command: [farm, worker]
  # A drain takes ten seconds at most, plus the denoiser call or the decode in flight.
  stop_grace_period: 2m
  healthcheck: *alive
  volumes: [cache:/home/farm/.cache]

services:
  postgres:
    image: postgres:18
    restart: unless-stopped
    command: [postgres, --max_connections=300, --log_min_error_statement=panic]
    environment:
      POSTGRES_USER: farm
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes: [postgres:/var/lib/postgresql]
    healthcheck:
      <<: *often
      test: [CMD, pg_isready, --host=127.0.0.1, --username=farm]

  valkey:
    image: valkey/valkey:9
    restart: unless-stopped
    command: [valkey-server, --requirepass, "${VALKEY_PASSWORD:?}", --save, ""]
    environment:
      REDISCLI_AUTH: ${VALKEY_PASSWORD:?}
    healthcheck:
      <<: *often
      test: [CMD, valkey-cli, -e, ping]

  s3:
    image: dxflrs/garage:v2.2.0
    restart: unless-stopped
    command: [/garage, server]
    environment:
      GARAGE_RPC_SECRET: ${GARAGE_RPC_SECRET:?run ./deploy/make-env}
      GARAGE_ADMIN_TOKEN: ${GARAGE_ADMIN_TOKEN:?run ./deploy/make-env}
    ports: ["${LISTEN_ADDRESS:-127.0.0.1}:3900:3900"]
    volumes:
      - ./deploy/garage.toml:/etc/garage.toml:ro
      - s3:/var/lib/garage
    healthcheck:
      <<: *often
      test: [CMD, /garage, status]

  bucket:
    <<: *server
    command: [farm, provision-garage, "http://s3:3903"]
    environment:
      <<: *settings
      GARAGE_ADMIN_TOKEN: ${GARAGE_ADMIN_TOKEN:?}
    depends_on:
      s3: { condition: service_healthy }

  migrate:
    <<: *server
    command: [farm, migrate]
    environment:
      <<: *settings
      FARM_ADMIN_KEY: ${FARM_API_KEY:?run ./deploy/make-env}
    depends_on:
      postgres: { condition: service_healthy }

  api:
    <<: [*server, *role]
    command: [farm, api]
    environment:
      <<: [*settings, *garage-admin]
      FARM_HOST: 0.0.0.0
    ports: ["${LISTEN_ADDRESS:-127.0.0.1}:8700:8700"]
    healthcheck:
      <<: *often
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8700/readyz')"]

  keeper:
    <<: [*server, *role]
    command: [farm, keeper]
    environment:
      <<: [*settings, *garage-admin]
      FARM_ALIVE_FILE: /tmp/farm-alive
    healthcheck: *alive

  # Compose can't give each replica another GPU. So each sees them all, and takes the first that no other has locked.
  worker: &gpu-worker
    <<: *worker
    profiles: [gpu]
    command: [farm, worker, --gpu-locks, /home/farm/.cache/gpu-locks]
    environment:
      <<: *settings
      FARM_ALIVE_FILE: /tmp/farm-alive
      FARM_DEVICE: cuda
      FARM_SPLIT_SECONDS: ${FARM_SPLIT_SECONDS:-}
      HF_TOKEN: ${HF_TOKEN:-}
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

  # Workers help one another only within a container.
  all-gpus-worker:
    <<: *gpu-worker
    profiles: [all-gpus]
    command: [farm, worker, --gpus, all]
    shm_size: 8gb # NCCL passes data between GPUs through /dev/shm, of which a container otherwise gets 64 MB

  cpu-worker:
    <<: *worker
    profiles: [cpu]
    environment:
      <<: *settings
      FARM_ALIVE_FILE: /tmp/farm-alive
      FARM_DEVICE: cpu
      HF_TOKEN: ${HF_TOKEN:-}

volumes:
  postgres:
  s3:
  cache:
