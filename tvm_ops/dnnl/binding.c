/* Runs one descriptor (see descriptor.py) on oneDNN. The dispatcher loads this file as a library, and the BYOC
   codegen pastes it into its modules, so it is valid both as C and as C++. */
#include <stdlib.h>
#include <string.h>

#include "onednn.h"

enum { MAX_TENSORS = 5, MAX_RANK = 12, MAX_STEPS = MAX_TENSORS + 2, MAX_SLOTS = MAX_TENSORS + 2 };
enum { CONV, CONV_DATA, CONV_WEIGHTS, DECONV, POOL, POOL_BACKWARD, LRN, LRN_BACKWARD };
enum { DONE = 0, NON_FINITE = 1 }; /* A failure is oneDNN's status, negated. */

typedef struct {
    int64_t arg, dtype, rank, dims[MAX_RANK], strides[MAX_RANK];
    int64_t tag;         /* the caller's format, or 0 where `strides` gives it */
    int64_t working_tag; /* the format to ask oneDNN for, or 0 for the caller's */
    int64_t limit;       /* refuse an element whose bits, less the sign, reach this; 0 for no check */
} Tensor;

typedef struct {
    int64_t primitive, algorithm, kernel[3], strides[3], gaps[3], before[3], after[3];
    int64_t scale_mask, activated;
    double alpha, beta, k;
    int64_t count;
    Tensor tensors[MAX_TENSORS]; /* the inputs, then the output */
} Descriptor;

/* Where an argument lives: in one of the call's operands, or at an offset in its scratch. */
enum { IN_SCRATCH = -1 };
typedef struct { int arg; Handle format; int operand; int64_t offset; } Slot;
typedef struct { Handle primitive_desc, primitive; int count; Slot slots[MAX_SLOTS]; } Step;

/* Never changes once made, and owns no buffer, so any number of threads may run it at once. */
typedef struct {
    int64_t packed_bytes, scratch_bytes;
    const char *implementation;
    Descriptor desc;
    int threads, weight, step_count, main_step;
    Handle given[MAX_TENSORS], asked[MAX_TENSORS], plain_attributes, attributes, post_ops, forward, backward;
    Step pack, steps[MAX_STEPS];
} Kernel;

static Handle format_of(Handle primitive_desc, int arg) {
    Handle format = primitive_desc ? dnnl.primitive_desc_query_md(primitive_desc, QUERY_ARG, arg) : 0;
    return format && dnnl.memory_desc_get_size(format) ? format : 0;
}

static int describe_tensor(Handle *format, const Tensor *tensor, int tag) {
    if (tag) return dnnl.memory_desc_create_with_tag(format, tensor->rank, tensor->dims, tensor->dtype, tag);
    return dnnl.memory_desc_create_with_strides(format, tensor->rank, tensor->dims, tensor->dtype, tensor->strides);
}

static int describe_attributes(Kernel *kernel) {
    const Descriptor *desc = &kernel->desc;
    Handle *both[] = {&kernel->plain_attributes, &kernel->attributes};
    for (int i = 0; i < 2; i++) {
        TRY(dnnl.primitive_attr_create(both[i]));
        /* The library's own scratchpad is tied to the thread that made the primitive. */
        TRY(dnnl.primitive_attr_set_scratchpad_mode(*both[i], USER_SCRATCHPAD));
        /* ONEDNN_DEFAULT_FPMATH_MODE could otherwise lower the precision. */
        TRY(dnnl.primitive_attr_set_fpmath_mode(*both[i], STRICT_MATH));
    }
    if (desc->scale_mask)
        TRY(dnnl.primitive_attr_set_scales_mask(kernel->attributes, ARG_WEIGHTS, desc->scale_mask));
    if (!desc->activated) return 0;
    TRY(dnnl.post_ops_create(&kernel->post_ops));
    TRY(dnnl.post_ops_append_eltwise(kernel->post_ops, RELU, desc->alpha, 0));
    return dnnl.primitive_attr_set_post_ops(kernel->attributes, kernel->post_ops);
}

/* The format asked for a tensor or else for its gradient, or null. */
static Handle asked(const Kernel *kernel, int arg) {
    Handle gradient = 0;
    for (int i = 0; i < kernel->desc.count; i++) {
        if (kernel->desc.tensors[i].arg == arg) return kernel->asked[i];
        if (kernel->desc.tensors[i].arg == arg + ARG_DIFF) gradient = kernel->asked[i];
    }
    return gradient;
}

/* These 8-bit kernels go wrong on short rows and on cells that no tap reaches. oneDNN has others behind them. */
static int pass_over_faulty_deconvolutions(Handle primitive_desc) {
    for (;;) {
        const char *name;
        TRY(dnnl.primitive_desc_query(primitive_desc, QUERY_NAME, 0, &name));
        if (!strstr(name, "jit_deconvolution:") && !strstr(name, "jit_uni_int8:")) return 0;
        TRY(dnnl.primitive_desc_next_impl(primitive_desc));
    }
}

static int describe_primitives(Kernel *kernel) {
    const Descriptor *d = &kernel->desc;
    Handle src = asked(kernel, ARG_SRC), dst = asked(kernel, ARG_DST), weights = asked(kernel, ARG_WEIGHTS);
    Handle bias = asked(kernel, ARG_BIAS), attributes = kernel->attributes;
    Handle *forward = &kernel->forward, *backward = &kernel->backward;
    int kind = d->primitive == POOL_BACKWARD || d->primitive == LRN_BACKWARD ? TRAINING : INFERENCE;
#define CONV_WINDOW d->strides, d->gaps, d->before, d->after
#define POOL_WINDOW d->strides, d->kernel, d->gaps, d->before, d->after
#define LRN_WINDOW d->kernel[0], d->alpha, d->beta, d->k
    switch (d->primitive) {
    case CONV:
        return dnnl.convolution_forward_primitive_desc_create(
            forward, engine, kind, d->algorithm, src, weights, bias, dst, CONV_WINDOW, attributes);
    case DECONV:
        TRY(dnnl.deconvolution_forward_primitive_desc_create(
            forward, engine, kind, d->algorithm, src, weights, bias, dst, CONV_WINDOW, attributes));
        return pass_over_faulty_deconvolutions(*forward);
    /* These two take no forward hint: on a CPU it goes unused, and mixed types may have no forward. */
    case CONV_DATA:
        return dnnl.convolution_backward_data_primitive_desc_create(
            backward, engine, d->algorithm, src, weights, dst, CONV_WINDOW, 0, attributes);
    case CONV_WEIGHTS:
        return dnnl.convolution_backward_weights_primitive_desc_create(
            backward, engine, d->algorithm, src, weights, 0, dst, CONV_WINDOW, 0, attributes);
    case POOL:
    case POOL_BACKWARD:
        TRY(dnnl.pooling_forward_primitive_desc_create(
            forward, engine, kind, d->algorithm, src, dst, POOL_WINDOW, attributes));
        return kind == INFERENCE ? 0 : dnnl.pooling_backward_primitive_desc_create(
            backward, engine, d->algorithm, src, dst, POOL_WINDOW, *forward, attributes);
    default:
        TRY(dnnl.lrn_forward_primitive_desc_create(
            forward, engine, kind, d->algorithm, src, dst, LRN_WINDOW, attributes));
        return kind == INFERENCE ? 0 : dnnl.lrn_backward_primitive_desc_create(
            backward, engine, d->algorithm, asked(kernel, ARG_SRC + ARG_DIFF), dst, src, LRN_WINDOW, *forward,
            attributes);
    }
}

static Slot in_scratch(Kernel *kernel, int arg, Handle format) {
    Slot slot = {arg, format, IN_SCRATCH, kernel->scratch_bytes};
    kernel->scratch_bytes += (dnnl.memory_desc_get_size(format) + 63) / 64 * 64;
    return slot;
}

static int make_reorder(Kernel *kernel, Step *step, Slot from, Slot to) {
    from.arg = ARG_SRC;
    to.arg = ARG_DST;
    step->slots[step->count++] = from;
    step->slots[step->count++] = to;
    TRY(dnnl.reorder_primitive_desc_create(
        &step->primitive_desc, from.format, engine, to.format, engine, kernel->plain_attributes));
    return dnnl.primitive_create(&step->primitive, step->primitive_desc);
}

/* Moves a primitive descriptor into a new step, with those of the slots that it takes. */
static int add_step(Kernel *kernel, Handle *primitive_desc, const Slot *slots, int count) {
    Step *step = &kernel->steps[kernel->step_count++];
    step->primitive_desc = *primitive_desc;
    *primitive_desc = 0;
    for (int i = 0; i < count; i++)
        if (slots[i].arg > 2 * ARG_DIFF || format_of(step->primitive_desc, slots[i].arg))
            step->slots[step->count++] = slots[i];
    return dnnl.primitive_create(&step->primitive, step->primitive_desc);
}

/* The steps: reorder the inputs, run forward for the workspace if need be, compute, reorder the output. */
static int make_steps(Kernel *kernel) {
    Handle *main_desc = kernel->backward ? &kernel->backward : &kernel->forward;
    Handle workspace = format_of(kernel->backward, ARG_WORKSPACE);
    int count = kernel->desc.count, last = count - 1;
    Slot slots[MAX_SLOTS];
    TRY(dnnl.primitive_desc_query(*main_desc, QUERY_NAME, 0, &kernel->implementation));
    for (int i = 0; i <= last; i++) {
        int arg = kernel->desc.tensors[i].arg;
        Handle format = format_of(*main_desc, arg) ? format_of(*main_desc, arg) : kernel->asked[i];
        Slot given = {arg, kernel->given[i], i, 0};
        slots[i] = given;
        if (arg == ARG_WEIGHTS) {
            Slot plain = {arg, kernel->given[i], 0, 0}, packed = {arg, format, 1, 0};
            kernel->weight = i;
            kernel->packed_bytes = dnnl.memory_desc_get_size(slots[i].format = format);
            TRY(make_reorder(kernel, &kernel->pack, plain, packed));
        } else if (!dnnl.memory_desc_equal(format, given.format)) {
            slots[i] = in_scratch(kernel, arg, format);
            if (i < last) TRY(make_reorder(kernel, &kernel->steps[kernel->step_count++], given, slots[i]));
        }
    }
    if (workspace) {
        slots[count++] = in_scratch(kernel, ARG_WORKSPACE, workspace);
        slots[count++] = in_scratch(kernel, ARG_DST, format_of(kernel->forward, ARG_DST));
        TRY(add_step(kernel, &kernel->forward, slots, count));
    }
    kernel->main_step = kernel->step_count;
    TRY(add_step(kernel, main_desc, slots, count));
    Slot output = {0, kernel->given[last], last, 0};
    if (slots[last].operand == IN_SCRATCH)
        TRY(make_reorder(kernel, &kernel->steps[kernel->step_count++], slots[last], output));
    return 0;
}

/* Steps run one after another, so their scratchpads share the end of the scratch. */
static void give_scratchpad(Kernel *kernel, Step *step, int64_t offset) {
    Slot slot = {ARG_SCRATCHPAD, format_of(step->primitive_desc, ARG_SCRATCHPAD), IN_SCRATCH, offset};
    if (!slot.format) return;
    int64_t end = offset + dnnl.memory_desc_get_size(slot.format);
    step->slots[step->count++] = slot;
    if (end > kernel->scratch_bytes) kernel->scratch_bytes = end;
}

static int build(Kernel *kernel, int whole) {
    for (int i = 0; i < kernel->desc.count; i++) {
        const Tensor *tensor = &kernel->desc.tensors[i];
        TRY(describe_tensor(&kernel->given[i], tensor, tensor->tag));
        TRY(describe_tensor(&kernel->asked[i], tensor, tensor->working_tag ? tensor->working_tag : tensor->tag));
    }
    TRY(describe_attributes(kernel));
    TRY(describe_primitives(kernel));
    if (!whole) return 0;
    TRY(make_steps(kernel));
    int64_t offset = kernel->scratch_bytes;
    give_scratchpad(kernel, &kernel->pack, offset);
    for (int i = 0; i < kernel->step_count; i++) give_scratchpad(kernel, &kernel->steps[i], offset);
    return 0;
}

BINDING_API void binding_destroy(Kernel *kernel) {
    for (int i = -1; i < kernel->step_count; i++) {
        Step *step = i < 0 ? &kernel->pack : &kernel->steps[i];
        dnnl.primitive_destroy(step->primitive);
        dnnl.primitive_desc_destroy(step->primitive_desc);
    }
    dnnl.primitive_desc_destroy(kernel->forward);
    dnnl.primitive_desc_destroy(kernel->backward);
    dnnl.post_ops_destroy(kernel->post_ops);
    dnnl.primitive_attr_destroy(kernel->attributes);
    dnnl.primitive_attr_destroy(kernel->plain_attributes);
    for (int i = 0; i < MAX_TENSORS; i++) {
        dnnl.memory_desc_destroy(kernel->given[i]);
        dnnl.memory_desc_destroy(kernel->asked[i]);
    }
    free(kernel);
}

/* With no `result`, only asks whether oneDNN has the primitive. Zero threads means OpenMP's default. */
BINDING_API int binding_create(const Descriptor *desc, int threads, Kernel **result) {
    Kernel *kernel = (Kernel *)calloc(1, sizeof(Kernel));
    if (!kernel) return -OUT_OF_MEMORY;
    kernel->desc = *desc;
    int before = swap_threads(threads);
    kernel->threads = threads ? threads : before;
    int failure = build(kernel, result != 0);
    swap_threads(before);
    if (failure || !result) binding_destroy(kernel);
    else *result = kernel;
    return -failure;
}

typedef struct { const Tensor *tensor; const void *data; int64_t count, taken; int found; } Scan;
enum { SCAN_BLOCK = 1 << 16 };

static void scan_blocks(void *shared) {
    Scan *scan = (Scan *)shared;
    const void *data = scan->data;
    int32_t limit = scan->tensor->limit, found = 0;
    for (int64_t start; (start = __atomic_fetch_add(&scan->taken, SCAN_BLOCK, __ATOMIC_RELAXED)) < scan->count;) {
        int64_t end = start + SCAN_BLOCK < scan->count ? start + SCAN_BLOCK : scan->count;
        if (scan->tensor->dtype == FLOAT32)
            for (int64_t i = start; i < end; i++) found |= (((const int32_t *)data)[i] & INT32_MAX) >= limit;
        else
            for (int64_t i = start; i < end; i++) found |= (((const int16_t *)data)[i] & INT16_MAX) >= limit;
    }
    __atomic_fetch_or(&scan->found, found, __ATOMIC_RELAXED);
}

static int past_limit(const Tensor *tensor, const void *data, int threads) {
    Scan scan = {tensor, data, 1, 0, 0};
    if (!tensor->limit) return 0;
    for (int i = 0; i < tensor->rank; i++) scan.count *= tensor->dims[i];
    if (openmp.parallel && scan.count > SCAN_BLOCK) openmp.parallel(scan_blocks, &scan, threads, 0);
    else scan_blocks(&scan);
    return scan.found;
}

static int run_steps(const Kernel *kernel, const Step *steps, int count, void *scratch, void *const *operands) {
    Handle stream = 0;
    int before = swap_threads(kernel->threads), failure = dnnl.stream_create(&stream, engine, IN_ORDER);
    for (const Step *step = steps; step < steps + count && !failure; step++) {
        Argument arguments[MAX_SLOTS] = {{0, 0}};
        for (int i = 0; i < step->count && !failure; i++) {
            const Slot *slot = &step->slots[i];
            void *data = slot->operand == IN_SCRATCH ? (char *)scratch + slot->offset : operands[slot->operand];
            arguments[i].arg = slot->arg;
            failure = dnnl.memory_create(&arguments[i].memory, slot->format, engine, data);
        }
        if (!failure) failure = dnnl.primitive_execute(step->primitive, stream, step->count, arguments);
        if (!failure) failure = dnnl.stream_wait(stream);
        for (int i = 0; i < step->count; i++) dnnl.memory_destroy(arguments[i].memory);
    }
    dnnl.stream_destroy(stream);
    swap_threads(before);
    return -failure;
}

BINDING_API int binding_pack(const Kernel *kernel, void *scratch, void *weight, void *packed) {
    void *operands[] = {weight, packed};
    TRY(run_steps(kernel, &kernel->pack, 1, scratch, operands));
    return past_limit(&kernel->desc.tensors[kernel->weight], weight, kernel->threads) ? NON_FINITE : DONE;
}

BINDING_API int binding_run(const Kernel *kernel, void *scratch, void *const *operands) {
    for (int i = 0; i < kernel->desc.count; i++) {
        const Tensor *tensor = &kernel->desc.tensors[i];
        if (tensor->arg != ARG_WEIGHTS && past_limit(tensor, operands[i], kernel->threads)) return NON_FINITE;
    }
    return run_steps(kernel, kernel->steps, kernel->step_count, scratch, operands);
}

/* For the benchmark: no checks and no reorders, on the scratch as binding_run left it. */
BINDING_API int binding_run_primitive(const Kernel *kernel, void *scratch, void *const *operands) {
    return run_steps(kernel, &kernel->steps[kernel->main_step], 1, scratch, operands);
}
