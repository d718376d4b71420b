# docs/guide/docker.md describes the image. BASE may be any Debian image with Python, its headers and pip.
ARG BASE=python:3.12-slim

# The list is made in a stage of its own, so that torch is installed again only when the list itself changes.
FROM ${BASE} AS requirements
ARG EXTRAS=""
COPY pyproject.toml deploy/requirements.py /src/
RUN python /src/requirements.py /src/pyproject.toml ${EXTRAS} >/requirements.txt

FROM ${BASE}

# Triton compiles a small C launcher at run time.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# pip's default torch needs a driver for CUDA 13. TORCH_INDEX names one of PyTorch's indexes to take another from.
ARG TORCH_INDEX=""
COPY --from=requirements /requirements.txt /opt/kodkod/
RUN if [ -n "${TORCH_INDEX}" ]; then \
        pip install --no-cache-dir --index-url "${TORCH_INDEX}" "$(grep '^torch' /opt/kodkod/requirements.txt)"; \
    fi \
    && pip install --no-cache-dir --requirement /opt/kodkod/requirements.txt

COPY pyproject.toml README.md LICENSE /src/
COPY kodkod /src/kodkod
COPY deploy/healthcheck.py /opt/kodkod/
RUN pip install --no-cache-dir --no-deps /src && rm -rf /src && chmod -R a+rX /opt/kodkod

# Everything that kodkod writes is under /data. Its two folders exist so that a new volume on either gets their owner.
# They are not declared as volumes, which would hide what a /data volume already has in them.
RUN groupadd --gid 1000 kodkod \
    && useradd --uid 1000 --gid 1000 --home-dir /data --no-create-home kodkod \
    && install -d -o 1000 -g 1000 /data /data/models /data/kernel-cache
USER 1000:1000
WORKDIR /data
VOLUME /data

# HOME and USER serve a --user that has no name here.
ENV HOME=/data \
    USER=kodkod \
    TRITON_CACHE_DIR=/data/kernel-cache/triton \
    NUMBA_CACHE_DIR=/data/kernel-cache/numba \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    TABBY_NETWORK_HOST=0.0.0.0
EXPOSE 5000
HEALTHCHECK --interval=30s --timeout=15s --start-period=30m CMD ["python", "-I", "/opt/kodkod/healthcheck.py"]
ENTRYPOINT ["kodkod"]
CMD ["serve"]
