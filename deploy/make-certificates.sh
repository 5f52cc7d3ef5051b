#!/bin/sh
# Usage: make-certificates.sh FOLDER
# Makes ca.pem, and one certificate (cert.pem, key.pem) for the scheduler, the workers and the client.
# The authority's key is thrown away, so nothing else can ever be signed with it.
set -eu
umask 077
mkdir "$1"
cd "$1"
new() {
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365 "$@"
}
new -subj /CN=dmapdist-authority -keyout ca-key.pem -out ca.pem -addext keyUsage=critical,keyCertSign
new -subj /CN=dmapdist -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca-key.pem \
    -addext basicConstraints=critical,CA:FALSE
rm ca-key.pem
