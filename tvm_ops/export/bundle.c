/* A bundle's C interface: picks each function's variant, checks arguments, and calls its kernels. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bundle.h"
#include "launch.h"

enum { OK, BAD_ARGUMENT, UNSUPPORTED_CPU, OUT_OF_MEMORY }; /* as in bundle.template.h */
enum { ALIGNMENT = 64, MAX_THREADS = 1024 };
enum { PACKED, SHARED, PER_THREAD, WORK };
enum { STRAY_INDEX = 2 }; /* as in problem/status.py */
static const int64_t MAX_EXTENT = 2147483647, MAX_ELEMENTS = 1LL << 40;

static __thread char message[512];

static int fail(int code, const Function *function, const char *format, ...) {
    va_list values;
    va_start(values, format);
    int used = snprintf(message, sizeof message, "%.300s: ", function->name);
    vsnprintf(message + used, sizeof message - used, format, values);
    va_end(values);
    return code;
}

const char *bundle_last_error(void) { return message; }

/* The first for the best machine that this CPU runs. */
static const Variant *variant_of(const Function *function) {
    for (int i = 0; i < function->variant_count; i++)
        if (cpu_runs(function->variants[i].machine)) return &function->variants[i];
    char reason[200];
    cpu_explain(reason, sizeof reason);
    fail(UNSUPPORTED_CPU, function, "%s", reason);
    return NULL;
}

const char *bundle_isa(const Function *function) {
    const Variant *variant = variant_of(function);
    return variant ? cpu_isa_of(variant->machine) : NULL;
}

static size_t rounded(size_t value) { return (value + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }
static char *aligned(const void *pointer) { return (char *)rounded((size_t)pointer); }

/* What follows from a call's size and threads. */
typedef struct {
    const Variant *variant;
    int64_t *extents, (*shapes)[MAX_RANK], measured[4];
    size_t *bytes, scratch_bytes;
    int threads;
    char *scratch;
    void *owned;
} Call;

#define DECLARE_CALL(function)                                                                \
    int64_t extents[function->extent_count], shapes[function->operand_count][MAX_RANK];       \
    size_t bytes[function->operand_count];                                                    \
    Call call = {.extents = extents, .shapes = shapes, .bytes = bytes}

static int check_size(const Function *function, const int64_t *size, Call *call) {
    if (function->size_count && !size) return fail(BAD_ARGUMENT, function, "size is NULL");
    for (int i = 0; i < function->size_count; i++)
        if (size[i] < 1 || size[i] > MAX_EXTENT)
            return fail(BAD_ARGUMENT, function, "size[%d] must be from 1 to 2^31 - 1, not %lld", i, (long long)size[i]);
    memset(call->shapes, 0, function->operand_count * sizeof *call->shapes);
    function->describe(size, call->extents, call->shapes);
    for (int i = 0; i < function->extent_count; i++)
        if (call->extents[i] < 1 || call->extents[i] > MAX_EXTENT)
            return fail(BAD_ARGUMENT, function, "at this size an axis of the layer's output would have %lld cells",
                        (long long)call->extents[i]);
    for (int i = 0; i < function->operand_count; i++) {
        const Operand *operand = &function->operands[i];
        int64_t elements = 1;
        for (int axis = 0; axis < operand->rank; axis++)
            if (__builtin_mul_overflow(elements, call->shapes[i][axis], &elements) || elements > MAX_ELEMENTS)
                return fail(BAD_ARGUMENT, function, "%s would have more than 2^40 elements", operand->name);
        call->bytes[i] = elements * operand->item;
    }
    return OK;
}

static size_t working_bytes(const Call *call) {
    return rounded(call->measured[SHARED] + call->threads * call->measured[PER_THREAD]);
}

static int plan_call(const Function *function, const int64_t *size, int threads, Call *call) {
    const Variant *first = variant_of(function), *end = function->variants + function->variant_count;
    if (!first) return UNSUPPORTED_CPU;
    if (threads < 0 || threads > MAX_THREADS)
        return fail(BAD_ARGUMENT, function, "threads must be from 0 to %d, not %d", MAX_THREADS, threads);
    int error = check_size(function, size, call);
    if (error) return error;
    for (const Variant *each = first; !call->variant && each < end && each->machine == first->machine; each++)
        if (function->serves(each - function->variants, size)) call->variant = each;
    if (!call->variant) return fail(BAD_ARGUMENT, function, "the bundle holds no kernel for this size");

    call->variant->kernel.measure(call->extents, call->measured);
    call->threads = call->measured[WORK] < bundle_parallel_from_work ? 1 : threads ? threads : default_threads();
    /* A weight that was packed for another class of size is packed again, into scratch. */
    call->scratch_bytes = ALIGNMENT + working_bytes(call) + (function->size_count ? call->measured[PACKED] : 0);
    return OK;
}

int bundle_shape(const Function *function, const int64_t *size, const char *tensor, int64_t *shape) {
    DECLARE_CALL(function);
    int error = shape ? plan_call(function, size, 1, &call) : fail(BAD_ARGUMENT, function, "shape is NULL");
    for (int i = 0; !error && i < function->operand_count; i++)
        if (tensor ? !strcmp(tensor, function->operands[i].name) : i == function->inputs) {
            memcpy(shape, shapes[i], sizeof *shapes);
            return OK;
        }
    return error ? error : fail(BAD_ARGUMENT, function, "it has no tensor named %.100s", tensor);
}

size_t bundle_scratch_bytes(const Function *function, const int64_t *size, int threads) {
    DECLARE_CALL(function);
    return plan_call(function, size, threads, &call) ? 0 : call.scratch_bytes;
}

/* A packed weight is this header, one kernel's form, and then the weight itself, which every kernel takes too. */
typedef struct { const Variant *variant; size_t form_bytes; } PackedHeader;

static size_t packed_bytes(const Function *function, const Call *call, size_t form_bytes) {
    return 2 * ALIGNMENT + rounded(form_bytes) + call->bytes[function->weight];
}

size_t bundle_packed_bytes(const Function *function, const int64_t *size) {
    DECLARE_CALL(function);
    return plan_call(function, size, 1, &call) ? 0 : packed_bytes(function, &call, call.measured[PACKED]);
}

typedef struct { const char *name; const void *start; size_t bytes, item; } Span;

/* The spans from `written` on are outputs. The last is the scratch, which is filled in here. */
static int begin_call(const Function *function, Span *spans, int count, int written, void *scratch,
                      size_t scratch_bytes, Call *call) {
    if (scratch && scratch_bytes < call->scratch_bytes)
        return fail(BAD_ARGUMENT, function, "scratch has %zu bytes; expected %zu", scratch_bytes,
                    call->scratch_bytes);
    spans[count - 1] = (Span){"scratch", scratch, call->scratch_bytes, 1};
    for (int i = 0; i < count - !scratch; i++) {
        size_t start = (size_t)spans[i].start;
        if (!start) return fail(BAD_ARGUMENT, function, "%s is NULL", spans[i].name);
        if (start % spans[i].item)
            return fail(BAD_ARGUMENT, function, "%s is not aligned to its %zu-byte elements", spans[i].name,
                        spans[i].item);
        for (int j = 0; i >= written && j < i; j++)
            if (start < (size_t)spans[j].start + spans[j].bytes && (size_t)spans[j].start < start + spans[i].bytes)
                return fail(BAD_ARGUMENT, function, "%s overlaps %s", spans[i].name, spans[j].name);
    }
    if (!scratch && !(scratch = call->owned = malloc(call->scratch_bytes)))
        return fail(OUT_OF_MEMORY, function, "cannot allocate %zu bytes of scratch", call->scratch_bytes);
    call->scratch = aligned(scratch);
    return OK;
}

int bundle_pack(const Function *function, const int64_t *size, const void *weight, void *packed, void *scratch,
                size_t scratch_bytes, int threads) {
    DECLARE_CALL(function);
    int error = plan_call(function, size, threads, &call);
    if (error) return error;
    size_t form_bytes = call.measured[PACKED], all_bytes = packed_bytes(function, &call, form_bytes);
    Span spans[3] = {{"weight", weight, bytes[function->weight], function->operands[function->weight].item},
                     {"packed", packed, all_bytes, 1}};
    if ((error = begin_call(function, spans, 3, 1, scratch, scratch_bytes, &call))) return error;
    char *form = aligned(packed) + ALIGNMENT;
    call.variant->kernel.pack(call.scratch, call.threads, extents, (void *)weight, form);
    memcpy(form + rounded(form_bytes), weight, bytes[function->weight]);
    *(PackedHeader *)aligned(packed) = (PackedHeader){call.variant, form_bytes};
    free(call.owned);
    return OK;
}

static void zero_fill_lanes(const Operand *operand, const int64_t *shape, size_t bytes, char *data) {
    size_t vector = shape[5] * operand->item, unused = operand->fill * operand->item;
    for (int64_t sample = 1; unused && sample <= shape[0]; sample++)
        for (int64_t voxel = 0; voxel < shape[2] * shape[3] * shape[4]; voxel++)
            memset(data + sample * (bytes / shape[0]) - voxel * vector - unused, 0, unused);
}

/* Packs the weight for the kernel first, unless `header` holds its form. */
static int run_kernel(const Function *function, const PackedHeader *header, void **given, const Call *call) {
    const Kernel *kernel = &call->variant->kernel;
    void *operands[function->operand_count + 1];
    memcpy(operands, given, function->operand_count * sizeof *given);
    if (header) {
        char *form = (char *)header + ALIGNMENT, *plain = form + rounded(header->form_bytes);
        if (call->variant != header->variant) {
            form = call->scratch + working_bytes(call);
            kernel->pack(call->scratch, call->threads, call->extents, plain, form);
        }
        operands[function->weight] = plain;
        operands[function->operand_count] = form;
    }
    return kernel->run(call->scratch, call->threads, call->extents, operands);
}

int bundle_run(const Function *function, const int64_t *size, void **operands, void *scratch,
               size_t scratch_bytes, int threads) {
    DECLARE_CALL(function);
    int count = function->operand_count, error = plan_call(function, size, threads, &call);
    if (error) return error;
    Span spans[count + 1];
    for (int i = 0; i < count; i++)
        spans[i] = (Span){function->operands[i].name, operands[i], bytes[i], function->operands[i].item};
    const void *packed = function->weight < 0 ? NULL : operands[function->weight];
    const PackedHeader *header = packed ? (const PackedHeader *)aligned(packed) : NULL;
    size_t place = header ? (size_t)header->variant - (size_t)function->variants : 0;
    if (place >= function->variant_count * sizeof(Variant))
        return fail(BAD_ARGUMENT, function, "packed was not filled by this function's _pack, or was moved");
    if (function->weight >= 0)
        spans[function->weight] = (Span){"packed", packed, header ? packed_bytes(function, &call, header->form_bytes) : 0, 1};
    if ((error = begin_call(function, spans, count + 1, function->inputs, scratch, scratch_bytes, &call))) return error;

    for (int i = function->inputs; i < count; i++) zero_fill_lanes(&function->operands[i], shapes[i], bytes[i], operands[i]);
    if (run_kernel(function, header, operands, &call) == STRAY_INDEX)
        error = fail(BAD_ARGUMENT, function, "indices are out of range: pass those of the forward pass");
    free(call.owned);
    return error;
}
