/* quantize IN OUT: does what `llama-quantize --allow-requantize IN OUT Q4_0` does, with the library alone. */
#include <llama.h>

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    llama_model_quantize_params options = llama_model_quantize_default_params();
    options.ftype = LLAMA_FTYPE_MOSTLY_Q4_0;
    options.allow_requantize = true;
    return llama_model_quantize(argv[1], argv[2], &options) != 0;
}
