# docker build --build-arg EXTRAS=train --tag fededauth .
# EXTRAS is train for a site, authenticator, coordinator, or empty for the broker and the operator.
FROM python:3.14-slim-bookworm

RUN apt-get update \
    && apt-get install --yes --no-install-recommends mosquitto \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --home-dir /data --create-home fededauth

ARG EXTRAS=""
RUN --mount=type=bind,target=/source pip install --no-cache-dir "/source${EXTRAS:+[$EXTRAS]}"

USER fededauth
WORKDIR /data
ENV HOME=/data
ENTRYPOINT ["fededauth"]
CMD ["--help"]
