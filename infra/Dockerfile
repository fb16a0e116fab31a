# From the root of the checkout:  docker build --file infra/Dockerfile --tag chunkline .
FROM rust:1.100-trixie AS build
WORKDIR /source
COPY . .
ENV CARGO_PROFILE_RELEASE_STRIP=symbols
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/source/target \
    cargo build --release --locked --package chunkline --package chunkline-consumer --package chunkline-simulator \
    && install -D --target-directory=/programs \
        target/release/chunkline target/release/chunkline-consumer target/release/chunkline-simulator

FROM debian:trixie-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /programs /usr/local/bin
RUN useradd --uid 10001 --create-home chunkline
# A numeric id, so that Kubernetes can verify `runAsNonRoot`.
USER 10001
WORKDIR /home/chunkline
CMD ["chunkline-consumer"]
