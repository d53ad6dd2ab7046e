/* Follows binding.c in a BYOC module, and offers its descriptors as functions that TVM's runtime can call. */
#include <pthread.h>
#include <stdio.h>
#include <tvm/ffi/c_api.h>

typedef struct { Descriptor desc; int argument_of[MAX_TENSORS]; } Offload;

static pthread_mutex_t making = PTHREAD_MUTEX_INITIALIZER;

static int fail(const char *kind, const char *format, const char *detail) {
    char message[1024];
    snprintf(message, sizeof message, format, detail);
    TVMFFIErrorSetRaisedFromCStr(kind, message);
    return -1;
}

/* A forked child has none of the pool's threads and would wait for them for ever. */
static void release_pool(void) { openmp.pause(1); }

static int open_library(void) {
    const char *chosen = getenv("TVM_OPS_DNNL_LIBRARY");
    void *library = dlopen(chosen && *chosen ? chosen : LIBRARY_AT_EXPORT, RTLD_NOW);
    if (!library && !(chosen && *chosen)) library = dlopen("libdnnl.so.3", RTLD_NOW);
    if (!library) return fail("RuntimeError", "cannot load oneDNN (%s): set TVM_OPS_DNNL_LIBRARY", dlerror());
    const char *lacking = binding_open(library);
    if (!lacking && openmp.pause) pthread_atfork(release_pool, 0, 0);
    return lacking ? fail("RuntimeError", "expected oneDNN 3.x, but the library lacks %s", lacking) : 0;
}

/* A primitive is made on its first call, for the CPU that runs it, and lasts as long as the process. */
static int make_once(const char *name, const Descriptor *desc, Kernel **kernel) {
    pthread_mutex_lock(&making);
    int failure = engine ? 0 : open_library();
    if (!failure && !*kernel && binding_create(desc, 0, kernel))
        failure = fail("RuntimeError", "oneDNN cannot make the primitive for %s on this CPU", name);
    pthread_mutex_unlock(&making);
    return failure;
}

/* The virtual machine has checked shapes and types. Returns null for a tensor that is not dense. */
static void *data_of(const TVMFFIAny *argument) {
    const DLTensor *tensor = (const DLTensor *)argument->v_ptr;
    if (argument->type_index == kTVMFFITensor) tensor = (const DLTensor *)(argument->v_obj + 1);
    int64_t stride = 1;
    for (int axis = tensor->ndim - 1; tensor->strides && axis >= 0; stride *= tensor->shape[axis--])
        if (tensor->shape[axis] > 1 && tensor->strides[axis] != stride) return 0;
    return (char *)tensor->data + tensor->byte_offset;
}

static int call(const char *name, const Offload *offload, Kernel **made, const TVMFFIAny *arguments) {
    TRY(make_once(name, &offload->desc, made));
    const Kernel *kernel = *made;
    void *operands[MAX_TENSORS], *memory;
    for (int i = 0; i < offload->desc.count; i++)
        if (!(operands[i] = data_of(&arguments[offload->argument_of[i]])))
            return fail("ValueError", "%s takes contiguous tensors only", name);
    int64_t packed_bytes = (kernel->packed_bytes + 63) / 64 * 64;
    if (posix_memalign(&memory, 64, packed_bytes + kernel->scratch_bytes))
        return fail("MemoryError", "no memory for the scratch of %s", name);
    int failure = 0;
    if (packed_bytes) {
        failure = binding_pack(kernel, (char *)memory + packed_bytes, operands[kernel->weight], memory);
        operands[kernel->weight] = memory;
    }
    if (!failure) failure = binding_run(kernel, (char *)memory + packed_bytes, operands);
    free(memory);
    return failure ? fail("RuntimeError", "oneDNN failed in %s", name) : 0;
}

#ifdef __cplusplus
#define EXPORTED extern "C" TVM_FFI_DLL_EXPORT
#else
#define EXPORTED TVM_FFI_DLL_EXPORT
#endif

#define OFFLOAD(name, ...) \
    EXPORTED int __tvm_ffi_##name(void *self, const TVMFFIAny *arguments, int32_t count, TVMFFIAny *result) { \
        static const Offload offload = __VA_ARGS__; \
        static Kernel *kernel; \
        return call(#name, &offload, &kernel, arguments); \
    }
