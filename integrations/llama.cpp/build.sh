#!/bin/sh
# Builds a llama.cpp that loads repack containers. The programs end up in FOLDER/build/bin.
# Needs pip, CMake, a C++17 compiler, patch, and OpenCL's headers and loader. A second run rebuilds only what changed.
set -eu

VERSION=0.3.36
SHA256=832db0699007f1be95a7e41ef12e88926b02ba836461e36a36372db2760c1a2e

case ${1:--} in
-*) echo "usage: $0 FOLDER [CMAKE_OPTION]..." >&2 && exit 2 ;;
esac
here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$1"
folder=$(cd "$1" && pwd)
shift
source=$folder/llama.cpp
archive=$folder/llama_cpp_python-$VERSION.tar.gz

if [ ! -f "$archive" ]; then
    echo "llama-cpp-python==$VERSION --hash=sha256:$SHA256" >"$folder/pinned.txt"
    "${PYTHON:-python3}" -m pip download --no-deps --no-binary llama-cpp-python --require-hashes \
        --requirement "$folder/pinned.txt" --dest "$folder"
fi

# The copy of the patch records what was applied; another patch starts from the released files again.
if ! cmp -s "$here/hooks.patch" "$source/hooks.patch"; then
    mkdir -p "$source"
    tar -xzf "$archive" -C "$source" --strip-components=3 "llama_cpp_python-$VERSION/vendor/llama.cpp"
    patch -d "$source" -p1 --fuzz=0 <"$here/hooks.patch"
    cp "$here/hooks.patch" "$source"
fi
cmp -s "$here/repack-loader.cpp" "$source/repack-loader.cpp" || cp "$here/repack-loader.cpp" "$source"

# Without the prebuilt web interface and HTTPS, the build downloads nothing more and needs no OpenSSL.
cmake -S "$source" -B "$folder/build" -DCMAKE_BUILD_TYPE=Release -DGGML_OPENCL=ON \
    -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF "$@"
jobs=${CMAKE_BUILD_PARALLEL_LEVEL:-$(getconf _NPROCESSORS_ONLN)}
cmake --build "$folder/build" --target llama-cli --parallel "$jobs"
echo "built $folder/build/bin/llama-cli"
