/* The little that the binding needs of oneDNN's C ABI, which is stable throughout 3.x. It is looked up at
   run time, so neither oneDNN's headers nor its library need be there to compile. */
#include <dlfcn.h>
#include <stdint.h>
#include <stddef.h>

#ifndef BINDING_API
#define BINDING_API
#endif

/* oneDNN's own constants. A gradient's argument is its tensor's plus ARG_DIFF. */
enum { ARG_SRC = 1, ARG_DST = 17, ARG_WEIGHTS = 33, ARG_BIAS = 41, ARG_WORKSPACE = 64, ARG_SCRATCHPAD = 80 };
enum { ARG_DIFF = 128, TRAINING = 64, INFERENCE = 96, QUERY_NAME = 8, QUERY_ARG = 255 };
enum { CPU = 1, IN_ORDER = 1, USER_SCRATCHPAD = 1, STRICT_MATH = 0, RELU = 32, FLOAT32 = 3, OUT_OF_MEMORY = 1 };

typedef void *Handle;
typedef const int64_t *Dims;
typedef struct { int arg; Handle memory; } Argument;

#define WINDOW Dims, Dims, Dims, Dims
#define FUNCTIONS(F) \
    F(int, engine_create, Handle *, int, size_t) \
    F(int, stream_create, Handle *, Handle, unsigned) \
    F(int, stream_wait, Handle) \
    F(int, stream_destroy, Handle) \
    F(int, memory_desc_create_with_tag, Handle *, int, Dims, int, int) \
    F(int, memory_desc_create_with_strides, Handle *, int, Dims, int, Dims) \
    F(int, memory_desc_equal, Handle, Handle) \
    F(size_t, memory_desc_get_size, Handle) \
    F(int, memory_desc_destroy, Handle) \
    F(int, memory_create, Handle *, Handle, Handle, void *) \
    F(int, memory_destroy, Handle) \
    F(int, post_ops_create, Handle *) \
    F(int, post_ops_append_eltwise, Handle, int, float, float) \
    F(int, post_ops_destroy, Handle) \
    F(int, primitive_attr_create, Handle *) \
    F(int, primitive_attr_set_scratchpad_mode, Handle, int) \
    F(int, primitive_attr_set_fpmath_mode, Handle, int) \
    F(int, primitive_attr_set_scales_mask, Handle, int, int) \
    F(int, primitive_attr_set_post_ops, Handle, Handle) \
    F(int, primitive_attr_destroy, Handle) \
    F(int, primitive_desc_query, Handle, int, int, void *) \
    F(Handle, primitive_desc_query_md, Handle, int, int) \
    F(int, primitive_desc_next_impl, Handle) \
    F(int, primitive_desc_destroy, Handle) \
    F(int, primitive_create, Handle *, Handle) \
    F(int, primitive_execute, Handle, Handle, int, const Argument *) \
    F(int, primitive_destroy, Handle) \
    F(int, reorder_primitive_desc_create, Handle *, Handle, Handle, Handle, Handle, Handle) \
    F(int, convolution_forward_primitive_desc_create, Handle *, Handle, int, int, \
      Handle, Handle, Handle, Handle, WINDOW, Handle) \
    F(int, deconvolution_forward_primitive_desc_create, Handle *, Handle, int, int, \
      Handle, Handle, Handle, Handle, WINDOW, Handle) \
    F(int, convolution_backward_data_primitive_desc_create, Handle *, Handle, int, \
      Handle, Handle, Handle, WINDOW, Handle, Handle) \
    F(int, convolution_backward_weights_primitive_desc_create, Handle *, Handle, int, \
      Handle, Handle, Handle, Handle, WINDOW, Handle, Handle) \
    F(int, pooling_forward_primitive_desc_create, Handle *, Handle, int, int, \
      Handle, Handle, Dims, WINDOW, Handle) \
    F(int, pooling_backward_primitive_desc_create, Handle *, Handle, int, \
      Handle, Handle, Dims, WINDOW, Handle, Handle) \
    F(int, lrn_forward_primitive_desc_create, Handle *, Handle, int, int, \
      Handle, Handle, int64_t, float, float, float, Handle) \
    F(int, lrn_backward_primitive_desc_create, Handle *, Handle, int, \
      Handle, Handle, Handle, int64_t, float, float, float, Handle, Handle)

#define DECLARE(result, name, ...) result (*name)(__VA_ARGS__);
static struct { FUNCTIONS(DECLARE) } dnnl;
static struct {
    int (*get_threads)(void), (*pause)(int);
    void (*set_threads)(int), (*parallel)(void (*body)(void *), void *data, unsigned threads, unsigned flags);
} openmp;
static Handle engine;

#define TRY(call) do { int failure = (call); if (failure) return failure; } while (0)
#define LOOK_UP(pointer, symbol) (*(void **)&pointer = dlsym(library, symbol))

/* Takes the result of dlopen. Returns the name of what the library lacks, or null. */
BINDING_API const char *binding_open(void *library) {
    if (engine) return 0;
#define RESOLVE(result, name, ...) if (!LOOK_UP(dnnl.name, "dnnl_" #name)) return "dnnl_" #name;
    FUNCTIONS(RESOLVE)
    /* Looked up through oneDNN, these belong to the OpenMP runtime that it was built for, if any. */
    LOOK_UP(openmp.get_threads, "omp_get_max_threads");
    LOOK_UP(openmp.set_threads, "omp_set_num_threads");
    LOOK_UP(openmp.parallel, "GOMP_parallel");
    LOOK_UP(openmp.pause, "omp_pause_resource_all");
    return dnnl.engine_create(&engine, CPU, 0) ? "a CPU engine" : 0;
}

/* Sets the calling thread's count, unless that is 0, and returns the one before. */
static int swap_threads(int threads) {
    int before = openmp.get_threads ? openmp.get_threads() : 0;
    if (before && threads) openmp.set_threads(threads);
    return before;
}
