# From the root of the repository:
#   docker build --file deploy/Dockerfile --tag tokenmill:0.1.0 .
#   docker build --file deploy/Dockerfile --tag tokenmill-router:0.1.0 --target router .

FROM python:3.11-slim-bookworm AS router
RUN apt-get update \
    && apt-get install --yes --no-install-recommends nginx-light \
    && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir vllm-router==0.1.17
USER 10001:10001
EXPOSE 8080
ENTRYPOINT ["vllm-router"]

# Kernels are chosen when the program starts, so one image suits every CPU of its architecture.
FROM rust:1.94-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --package tokenmill-cli

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates tini \
    && rm -rf /var/lib/apt/lists/* \
    && install --directory --owner 10001 --group 10001 /models
COPY --from=build /source/target/release/tokenmill /usr/local/bin/
ENV HF_HOME=/models
USER 10001:10001
EXPOSE 8080
# Process 1 ignores signals that it has no handler for, so without tini, SIGTERM would not end a download or a batch.
ENTRYPOINT ["tini", "--", "tokenmill"]
# The server does not start on this address without a key: docker run --env TOKENMILL_API_KEY ...
CMD ["serve", "--host=0.0.0.0"]
