#!/bin/sh
# A trainer sharded over two ranks, and two generators, as three separate jobs. Needs `transformers`.
set -eu
here=$(dirname "$0")
channel=$(mktemp -d)
export GLOO_SOCKET_IFNAME=lo

python "$here/generator.py" "$channel" --name "generator A" &
first=$!
python "$here/generator.py" "$channel" --name "generator B" --background --tcp &
second=$!
trap 'kill $first $second 2>/dev/null || true; rm -rf "$channel"' EXIT

closeranks run --nproc-per-node 2 "$here/trainer.py" "$channel"
wait $first
wait $second
