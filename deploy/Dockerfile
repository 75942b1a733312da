# From the root of the repository: docker build -f deploy/Dockerfile -t sennit .
FROM python:3.11-bookworm AS build
COPY . /src
RUN python -m pip wheel --no-deps --wheel-dir /wheels /src

FROM python:3.11-slim-bookworm
COPY --from=build /wheels /wheels
RUN python -m venv /opt/sennit && /opt/sennit/bin/pip install --no-cache-dir /wheels/*.whl
# Downloads and quantized models go here. Any user may write, so that `docker run --user` works.
RUN mkdir -m 1777 /data
ENV XDG_CACHE_HOME=/data
VOLUME /data
USER 10001
EXPOSE 8000
HEALTHCHECK --start-period=10m CMD ["/opt/sennit/bin/python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('HEAD', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["/opt/sennit/bin/sennit", "serve", "--host", "0.0.0.0"]
