# From the top of a checkout: docker build --file deploy/Dockerfile --tag tacho .

FROM rust:1.95.0-bookworm AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry,sharing=locked \
    --mount=type=cache,target=/src/target,sharing=locked \
    cargo build --release --locked --bin tacho \
    && strip --strip-debug -o /tacho target/release/tacho \
    && mkdir /empty

# glibc, libgcc and the CA roots, and no shell.
FROM gcr.io/distroless/cc-debian13:nonroot
LABEL org.opencontainers.image.title="Tacho" \
      org.opencontainers.image.description="An OpenAI-compatible gateway that measures every request" \
      org.opencontainers.image.licenses="Apache-2.0"
COPY --from=build /tacho /usr/local/bin/tacho
COPY --from=build /src/LICENSE /usr/share/doc/tacho/LICENSE
# A new volume takes its owner from the folder that it covers.
COPY --from=build --chown=65532:65532 /empty /var/lib/tacho
# By number, since Kubernetes cannot tell whether a name is root's.
USER 65532:65532
# Models are downloaded into the volume too, so the rest can be read-only.
ENV TACHO_DATA_DIR=/var/lib/tacho XDG_CACHE_HOME=/var/lib/tacho/cache
VOLUME /var/lib/tacho
EXPOSE 4100 4101

# There is no curl, but this command fails unless the admin listener answers. The first start may download a model.
HEALTHCHECK --interval=10s --timeout=5s --start-period=15m CMD ["tacho", "upstreams"]

# The addresses are not in CMD, where any argument of `docker run` would replace them.
ENTRYPOINT ["tacho", "serve", "--listen", "0.0.0.0:4100", "--admin-listen", "0.0.0.0:4101"]
