# Unbuilt: this file has not yet been through `docker build`. See docs/installing.md.
FROM python:3.11-slim-bookworm

# The compiler stays in the image, because torch.compile needs one.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        g++ pkg-config libgrpc++-dev libprotobuf-dev protobuf-compiler \
    && rm -rf /var/lib/apt/lists/*

ENV PIP_NO_CACHE_DIR=1

# A layer of its own, so that a change to the code does not download torch again.
COPY scripts/requirements.txt /opt/torchbeast/tested.txt
RUN pip install --constraint /opt/torchbeast/tested.txt torch setuptools

ARG EXTRAS=atari,plot,video
COPY . /opt/torchbeast/source
RUN TORCHBEAST_NATIVE_GRPC=ON \
    pip install --constraint /opt/torchbeast/tested.txt "/opt/torchbeast/source[${EXTRAS}]"

RUN useradd --create-home --uid 1000 torchbeast \
    && install --directory --owner torchbeast /home/torchbeast/logs
USER torchbeast
WORKDIR /home/torchbeast
CMD ["polybeast", "--help"]
