# From the clone's root:
#   docker build -f deploy/Dockerfile -t omni-serve .
#   docker build -f deploy/Dockerfile -t omni-serve:cuda --target cuda .
FROM python:3.12-slim AS base
RUN useradd --uid 1000 --home-dir /data --create-home omni
ENV PIP_NO_CACHE_DIR=1
# Models, prepared graphs and stored voices.
VOLUME /data
WORKDIR /data
EXPOSE 8000
# The first start may download for a long time, and the port opens only after that.
HEALTHCHECK --start-period=15m CMD ["python", "-c", "import sys, urllib.request as u; u.urlopen(sys.argv[1], timeout=10)", "http://127.0.0.1:8000/health"]
ENTRYPOINT ["omni-serve"]
# `docker stop` kills after 10 s, while calls have 30 s to end: use docker run --stop-timeout 45.
# To serve with no key, give the command yourself: docker run ... omni-serve serve --host 0.0.0.0
CMD ["serve", "--host", "0.0.0.0", "--port", "8000", "--require-api-key"]

# torch's default wheels bring the CUDA libraries. The host needs only the driver and its container toolkit.
FROM base AS cuda
RUN pip install torch==2.13.0
COPY . /src
RUN pip install '/src[vision,wyoming]'
USER omni

FROM base AS cpu
RUN pip install torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
COPY . /src
RUN pip install '/src[vision,wyoming]'
USER omni
