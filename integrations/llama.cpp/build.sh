#!/bin/sh
# Builds a llama.cpp 1.0 that loads repack containers. The programs and libraries end up in FOLDER/build/bin.
# Needs pip, CMake, a C++17 compiler and patch. Without -DGGML_OPENCL=OFF, it also needs OpenCL's headers and loader.
# TARGETS names other targets of llama.cpp's to build; `llama` is the library alone. A second run rebuilds only what
# changed.
set -eu

targets=${TARGETS:-llama-cli llama-server llama-bench llama-completion}

case ${1:--} in
-*) echo "usage: [TARGETS='TARGET...'] $0 FOLDER [CMAKE_OPTION]..." >&2 && exit 2 ;;
esac
for program in cmake patch; do
    command -v $program >/dev/null || { echo "$0 needs $program; install it" >&2 && exit 1; }
done
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=/dev/null
. "$here/pins.sh"
mkdir -p "$1"
folder=$(cd "$1" && pwd)
shift
source=$folder/llama.cpp
stamp=.from-${source_version:?}
released=$folder/released # the files that a patch has ever touched, as they were before
staging=$folder/staging

unpack_source() {
    if [ -e "$source" ]; then
        echo "$source is not from llama-cpp-python $source_version; remove it, or name another FOLDER" >&2
        exit 1
    fi
    rm -rf "$staging" "$released"
    "$here/fetch.sh" "$staging"
    touch "$staging/$stamp"
    mv "$staging" "$source"
}

# Copies the paths on standard input from one folder to another. Equal files keep their times, and so are not rebuilt.
copy_changed() {
    while read -r path; do
        mkdir -p "$(dirname "$2/$path")"
        cmp -s "$1/$path" "$2/$path" || cp "$1/$path" "$2/$path"
    done
}

patch_source() {
    sed -n 's|^--- a/||p' "$here"/patches/*.patch | while read -r path; do
        [ -e "$released/$path" ] || echo "$path"
    done | copy_changed "$source" "$released"

    rm -rf "$staging"
    cp -R "$released" "$staging"
    for patch in "$here"/patches/*.patch; do
        patch -d "$staging" -p1 --fuzz=0 --silent <"$patch"
    done
    cp -R "$here"/overlay/. "$staging"
    cp "$here"/common/*.[ch] "$here"/../c/*.[ch] "$here"/../../formats/packing/c/*.[ch] "$staging/vendor/repack"
    (cd "$staging" && find . -type f ! -name '*.orig') | copy_changed "$staging" "$source"
    # CMake compiles all that is in this folder, so an earlier repack's files must go.
    for file in "$source"/vendor/repack/*; do
        [ -e "$staging/vendor/repack/${file##*/}" ] || rm "$file"
    done
    rm -rf "$staging"
}

[ -e "$source/$stamp" ] || unpack_source
patch_source

# Without the prebuilt web interface and HTTPS, the build downloads nothing more and needs no OpenSSL.
cmake -S "$source" -B "$folder/build" -DCMAKE_BUILD_TYPE=Release -DGGML_OPENCL=ON \
    -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF "$@"
jobs=${CMAKE_BUILD_PARALLEL_LEVEL:-$(getconf _NPROCESSORS_ONLN)}
# shellcheck disable=SC2086 # a list of words
cmake --build "$folder/build" --parallel "$jobs" --target $targets
echo "built $targets in $folder/build/bin"
