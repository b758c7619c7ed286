# A worker. Build from the repository's root: docker build -f workers/Dockerfile .
FROM python:3.11-slim

# torch brings its own CUDA libraries; the driver comes from the host.
COPY workers/requirements.txt /src/workers/
RUN pip install --no-cache-dir --requirement /src/workers/requirements.txt
COPY . /src
RUN pip install --no-cache-dir /src

RUN useradd --create-home --uid 1000 sweepd \
    && install --directory --owner sweepd /var/lib/sweepd/home
USER sweepd
WORKDIR /home/sweepd
# `utility` adds NVML, through which the worker finds its GPU.
ENV SWEEPD_HOME=/var/lib/sweepd/home NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["sweepd", "worker"]
