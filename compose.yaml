# Each party starts only its own service. Its folder ./data/SERVICE must belong to user 1000, and is
# where it enrols, with its images inside:
#   docker compose run --rm agent enrol request lab-a
#   docker compose run --rm agent enrol install lab-a.grant.json --images photos
#   docker compose up --detach agent
x-service: &service
  init: true
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  broker:
    <<: *service
    profiles: [broker]
    build: .
    command: [broker, run]
    volumes: ["./data/broker:/data"]
    ports: ["${BROKER_PORT:-8883}:${BROKER_PORT:-8883}"]
  authenticator:
    <<: *service
    profiles: [authenticator]
    build: {context: ., args: {EXTRAS: authenticator}}
    command: [authenticator, run]
    volumes: ["./data/authenticator:/data"]
  coordinator:
    <<: *service
    profiles: [coordinator]
    build: {context: ., args: {EXTRAS: coordinator}}
    command: [coordinator, run]
    volumes: ["./data/coordinator:/data"]
  agent:
    <<: *service
    profiles: [agent]
    build: {context: ., args: {EXTRAS: train}}
    command: [agent, run]
    volumes: ["./data/agent:/data"]
