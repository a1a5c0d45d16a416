# From the checkout's top: docker build --file deploy/Dockerfile --tag modelbay .
# cpu, cuda, or onnx for a small image without PyTorch.
ARG EXTRAS=cpu

FROM python:3.11-slim AS build
ARG EXTRAS
# Name PyTorch's CPU index here to do without gigabytes of CUDA libraries.
ARG PIP_EXTRA_INDEX_URL
COPY . /source
RUN python -m venv /opt/modelbay \
    && /opt/modelbay/bin/pip install --no-cache-dir --constraint /source/constraints.txt "/source[${EXTRAS}]"

FROM python:3.11-slim
ARG EXTRAS
# tini collects the processes that a killed worker leaves. On a GPU, torch runs some operations, such as bmm,
# with Triton, which compiles C when it is first used.
# LightGBM's wheel needs the system's libgomp, be it from the tabular extra or from a bundle's requirements.
# The kernel hides the variables of a program that its user cannot read, so workers find no token in tini's.
RUN case "$EXTRAS" in *cuda*) compiler="gcc libc6-dev" ;; *) compiler="" ;; esac \
    && apt-get update \
    && apt-get install --yes --no-install-recommends tini libgomp1 $compiler \
    && chmod 711 /usr/bin/tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --home-dir /data --create-home modelbay
COPY --from=build /opt/modelbay /opt/modelbay
ENV PATH=/opt/modelbay/bin:$PATH HOME=/data MODELBAY_HOST=0.0.0.0 MODELBAY_STORAGE=/data/storage
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8080
ENTRYPOINT ["tini", "--", "modelbay"]
CMD ["serve"]
