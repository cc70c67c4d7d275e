#!/bin/sh
# Builds the library of `repack run` as FILE, for a machine without Python. CC names the compiler, such as the NDK's
# aarch64-linux-android28-clang, and further arguments go to it. It needs none of ggml's headers.
set -eu
case ${1:--} in
-*) echo "usage: [CC=COMPILER] $0 FILE [OPTION]..." >&2 && exit 2 ;;
esac
root=$(cd "$(dirname "$0")/../.." && pwd)
library=$1
shift
for folder in integrations/llama.cpp/preload integrations/llama.cpp/check integrations/llama.cpp/common \
    integrations/c formats/packing/c; do
    set -- "$@" "-I$root/$folder" "$root/$folder"/*.c
done
# Android needs pages of 16 KiB. CC may have options of its own.
${CC:-cc} -std=c11 -O3 -shared -fPIC -fvisibility=hidden -funwind-tables -pthread -Wl,-z,max-page-size=16384 \
    -I"$root/kernels/ggml" "$@" -ldl -lm -o "$library"
echo "built $library"
