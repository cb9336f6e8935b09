FROM debian:12 AS build
COPY . /isoline
RUN /isoline/scripts/package deb

FROM debian:12-slim
COPY --from=build /isoline/dist/*.deb /tmp/
RUN apt-get update \
 && apt-get install -y --no-install-recommends /tmp/*.deb libavformat59 libswscale6 \
      libavif15 libheif1 libopenjp2-7 libtiff6 \
 && rm -r /tmp/*.deb /var/lib/apt/lists/* \
 && useradd --create-home isoline \
 && install -d -o isoline /home/isoline/.cache
USER isoline
VOLUME /home/isoline/.cache
# A container's loopback cannot be published. `docker run -p` decides who can reach the port.
ENV ISOLINE_HOST=0.0.0.0
EXPOSE 8000
ENTRYPOINT ["isoline", "serve"]
