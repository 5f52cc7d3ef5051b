# A TLS cluster on one Docker host. No port is published. From this folder:
#   ./make-certificates.sh tls && mkdir data      # then put points.zarr in data/
#   export DMAPDIST_USER="$(id -u):$(id -g)"      # who owns tls/ and data/
#   docker compose up --detach --build --scale worker=4
#   docker compose run --rm job
name: dmapdist

x-common: &common
  image: dmapdist
  pull_policy: never
  init: true
  user: ${DMAPDIST_USER:-1000:1000}
  working_dir: /tmp
  volumes:
    - ./tls:/tls:ro
    - ./data:/data
    - ./compose-job.toml:/job.toml:ro

services:
  scheduler:
    <<: *common
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command: >-
      dask scheduler --protocol tls --host scheduler --port 8786 --no-dashboard --dashboard-address 127.0.0.1:0
      --tls-ca-file /tls/ca.pem --tls-cert /tls/cert.pem --tls-key /tls/key.pem
    restart: unless-stopped

  worker:
    <<: *common
    command: >-
      dask worker tls://scheduler:8786 --nthreads 1 --memory-limit 4GB --no-dashboard --dashboard-address 127.0.0.1:0
      --tls-ca-file /tls/ca.pem --tls-cert /tls/cert.pem --tls-key /tls/key.pem
    depends_on: [scheduler]
    restart: unless-stopped

  job:
    <<: *common
    command: dmapdist refresh --config /job.toml --json
    depends_on: [scheduler]
    profiles: [job]
    stop_grace_period: 30s
