FROM python:3.12-slim

# Triton compiles a small C launcher at run time. The base image already has Python's headers.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md LICENSE /src/
COPY kodkod /src/kodkod
RUN pip install --no-cache-dir /src && rm -rf /src

# /data is the working and home directory: config.yml, api_tokens.yml, models, downloads and compiled kernels.
RUN useradd --uid 1000 --home-dir /data --create-home kodkod
USER kodkod
WORKDIR /data
VOLUME /data

ENV TABBY_NETWORK_HOST=0.0.0.0
EXPOSE 5000
ENTRYPOINT ["kodkod"]
CMD ["serve"]
