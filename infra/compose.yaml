# A deployment on one machine; see docs/deployment.md. The passwords come from infra/.env, and have no default.
name: chunkline

x-chunkline: &chunkline
  build: { context: .., dockerfile: infra/Dockerfile }
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-database: &database
  # The server has no certificate, and this connection stays on the Compose network of one machine.
  CHUNKLINE_DATABASE_URL: postgres://chunkline:${POSTGRES_PASSWORD:?set it in infra/.env}@postgres/chunkline?sslmode=disable

x-broker: &broker
  CHUNKLINE_BROKER_URL: amqp://chunkline:${RABBITMQ_PASSWORD:?set it in infra/.env}@rabbitmq/%2f

# For the jobs' CHUNKLINE_SECRET_* variables.
x-job-secrets: &job-secrets
  - { path: .env, required: false }

x-servers: &servers
  postgres: { condition: service_healthy }
  rabbitmq: { condition: service_healthy }

services:
  postgres:
    image: postgres:18
    restart: unless-stopped
    command: [postgres, -c, max_connections=300]
    environment:
      POSTGRES_USER: chunkline
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in infra/.env}
    ports: ["127.0.0.1:5432:5432"]
    volumes: ["postgres:/var/lib/postgresql"]
    healthcheck:
      # Over TCP, since the server that first sets up the data listens only on a socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=chunkline]
      interval: 5s
      start_period: 60s

  rabbitmq:
    image: rabbitmq:4.2-management
    restart: unless-stopped
    # RabbitMQ stores its data under the host name.
    hostname: rabbitmq
    environment:
      RABBITMQ_DEFAULT_USER: chunkline
      RABBITMQ_DEFAULT_PASS: ${RABBITMQ_PASSWORD:?set it in infra/.env}
    ports: ["127.0.0.1:5672:5672", "127.0.0.1:15672:15672"]
    volumes: ["rabbitmq:/var/lib/rabbitmq"]
    healthcheck:
      # RabbitMQ's own tools, run as root before the server is up, create a cookie file that it cannot read.
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/5672"]
      interval: 5s
      start_period: 60s

  consumer:
    <<: *chunkline
    restart: unless-stopped
    deploy: { replicas: 3 }
    environment:
      <<: [*database, *broker]
    env_file: *job-secrets
    depends_on: *servers
    # Longer than CHUNKLINE_DRAIN_TIMEOUT.
    stop_grace_period: 70s

  dashboard:
    <<: *chunkline
    restart: unless-stopped
    command: [chunkline, ui, --listen, "0.0.0.0:8080"]
    environment: *database
    ports: ["127.0.0.1:8080:8080"]
    depends_on: *servers

  # docker compose run --rm producer run JOB.toml
  producer:
    <<: *chunkline
    profiles: [producer]
    entrypoint: [chunkline]
    command: [runs]
    environment:
      <<: [*database, *broker]
    env_file: *job-secrets
    working_dir: /jobs
    volumes: ["${JOBS_FOLDER:-../jobs}:/jobs:ro"]
    depends_on: *servers

  # The tutorial's API, at http://simulator:8089 for the other containers only.
  simulator:
    <<: *chunkline
    profiles: [tutorial]
    command: [chunkline-simulator, --listen, "0.0.0.0:8089", --rate, "50", --latency, 200ms, --key, tutorial]

volumes:
  postgres:
  rabbitmq:
