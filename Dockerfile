FROM debian:12 AS build
COPY . /isoline
RUN /isoline/scripts/package deb

FROM debian:12-slim
COPY --from=build /isoline/dist/*.deb /tmp/
RUN apt-get update \
 && apt-get install -y --no-install-recommends /tmp/*.deb libavformat59 libswscale6 \
 && rm -r /tmp/*.deb /var/lib/apt/lists/* \
 && useradd --create-home isoline \
 && install -d -o isoline /home/isoline/.cache
USER isoline
VOLUME /home/isoline/.cache
EXPOSE 8000
ENTRYPOINT ["isoline", "serve"]
