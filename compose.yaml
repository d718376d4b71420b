# kodkod on this machine's GPUs, and Open WebUI at http://localhost:3000. See docs/guide/docker.md.
# It needs two keys in a file named .env, beside this one:
#   (umask 077; printf 'KODKOD_API_KEY=%s\nKODKOD_ADMIN_KEY=%s\n' $(openssl rand -hex 16) $(openssl rand -hex 16) >>.env)
name: kodkod

services:
  kodkod:
    build: .
    image: kodkod
    pull_policy: build # no image is published, so one of this name would be a stranger's
    # Writes the keys where the server reads them, then becomes the server.
    entrypoint:
      - sh
      - -ec
      - |
        (umask 077; printf "api_key: '%s'\nadmin_key: '%s'\n" "$$KODKOD_API_KEY" "$$KODKOD_ADMIN_KEY" >api_tokens.yml)
        exec kodkod "$$@"
      - kodkod
    command: [serve]
    env_file: .env # the keys, any TABBY_* setting, HF_TOKEN and OMP_NUM_THREADS
    environment:
      KODKOD_API_KEY: &api-key ${KODKOD_API_KEY:?put it in .env, as the top of compose.yaml shows}
      KODKOD_ADMIN_KEY: ${KODKOD_ADMIN_KEY:?put it in .env, as the top of compose.yaml shows}
    ports:
      - 127.0.0.1:5000:5000
    volumes:
      - data:/data
      - ${KODKOD_MODELS:-models}:/data/models
      - kernel-cache:/data/kernel-cache
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }
    shm_size: 1gb # this and memlock are for NCCL
    ulimits: { memlock: -1 }
    stop_grace_period: 45s # network.drain_seconds, and time to stop the engine
    restart: unless-stopped
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  open-webui:
    image: ghcr.io/open-webui/open-webui:v0.12.4
    depends_on: [kodkod]
    environment:
      OPENAI_API_BASE_URL: http://kodkod:5000/v1
      OPENAI_API_KEY: *api-key
      ENABLE_OLLAMA_API: "false"
    ports:
      - 127.0.0.1:3000:8080 # the first to sign up becomes its admin
    volumes:
      - open-webui:/app/backend/data
    restart: unless-stopped

volumes:
  data:
  models:
  kernel-cache:
  open-webui:
