# Two images: `server` for the API, the keeper and migrations, and `worker`, which adds torch.
FROM python:3.12-slim AS base
RUN useradd --create-home --uid 1000 farm && install -d -o farm /home/farm/.cache
WORKDIR /src
COPY pyproject.toml constraints.txt README.md ./
COPY migrations migrations
COPY farm farm
COPY api api
COPY worker worker

FROM base AS server
RUN pip install --no-cache-dir -c constraints.txt ".[server]"
USER farm
WORKDIR /home/farm

FROM base AS worker
# torch.compile builds its kernels' launchers with a C compiler. PyTorch's wheels bring CUDA with them.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir -c constraints.txt ".[worker,vision]"
ENV TORCHINDUCTOR_CACHE_DIR=/home/farm/.cache/inductor
USER farm
WORKDIR /home/farm
