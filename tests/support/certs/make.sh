#!/bin/sh
# Makes the certificates in this folder. They are FOR TESTS ONLY: the servers' key is public.
# The authority's key is thrown away, so nothing more can be signed with it.
set -eu
cd "$(dirname "$0")"
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
touch "$work/index"
cat > "$work/config" <<END
[ca]
default_ca = test
[test]
database = $work/index
new_certs_dir = $work
serial = $work/serial
default_md = sha256
policy = any
unique_subject = no
[any]
commonName = supplied
[authority]
basicConstraints = critical, CA:true
keyUsage = critical, keyCertSign
subjectKeyIdentifier = hash
[server]
basicConstraints = critical, CA:false
keyUsage = critical, digitalSignature
extendedKeyUsage = serverAuth
subjectKeyIdentifier = hash
authorityKeyIdentifier = keyid
subjectAltName = DNS:localhost, DNS:*.example.test, IP:127.0.0.1, IP:::1
END

sign() {  # NAME KEY EXTENSIONS LAST_YEAR SIGNER...
    name=$1 key=$2 extensions=$3 year=$4
    shift 4
    openssl req -new -key "$key" -subj "/CN=crewai_py TEST ONLY $name" -out "$work/request"
    openssl ca -batch -notext -rand_serial -config "$work/config" -keyfile "$work/key" "$@" \
        -extensions "$extensions" -startdate 20200101000000Z -enddate "${year}0101000000Z" \
        -in "$work/request" -out "$name.pem"
}

for key in "$work/key" test-only.key; do
    openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out "$key"
done
sign authority "$work/key" authority 2120 -selfsign
sign server test-only.key server 2120 -cert authority.pem
sign expired test-only.key server 2021 -cert authority.pem
