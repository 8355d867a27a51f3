# cryobox and gVisor. The context is a folder that holds the programs: cryobox, runsc and gVisor's
# folder gvisor-bin. See docs/deploying.md.

# Its glibc must be no older than that of the machine that built cryobox.
ARG BASE=debian:trixie-slim
FROM $BASE

# The daemon formats its disks with these, and checks the database's and the bucket's certificates.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        btrfs-progs ca-certificates e2fsprogs \
    && apt-get clean \
    && rm -rf /var/lib/apt/lists/*

COPY gvisor-bin /usr/local/bin/gvisor-bin
COPY runsc /usr/local/bin/
COPY cryobox /usr/local/bin/
RUN cryobox --version && runsc --version

# The state folder cannot be on the container's own overlay, and must outlive the container.
VOLUME /var/lib/cryobox
# Callers, and the other hosts of a cluster.
EXPOSE 8750 8751

# The daemon reaps orphans and handles SIGTERM, so it needs no init.
ENTRYPOINT ["/usr/local/bin/cryobox"]
CMD ["serve"]
