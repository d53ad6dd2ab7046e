/* A bundle's functions. Each is a program of one step, whose last shape is that step's extents. */
#include <stdlib.h>
#include <string.h>

#include "interface.h"
#include "launch.h"

enum { BUNDLE_RANK = 6 };
enum { INDEX_OUT_OF_RANGE = 2 }; /* as in problem/status.py */

static char *aligned(const void *pointer) { return (char *)rounded((int64_t)pointer, ALIGNMENT); }
static const Step *step_of(const Entry *entry) { return ITEMS(Step, entry->program, entry->program->steps); }

/* The one step's buffers are the ports, in order. */
static inline Span span_of(const Entry *entry, const Plan *plan, int port, const void *start) {
    Number bytes = ITEMS(Buffer, entry->program, entry->program->buffers)[port].bytes;
    return (Span){entry->ports[port].label, start, plan->numbers[bytes], entry->ports[port].item_bytes};
}

static int refuse(const Entry *entry, const Plan *plan, int status) {
    if (status == LACKS_KERNELS) return FAIL(entry, BAD_ARGUMENT, "the bundle holds no kernel for this size");
    int64_t extents[step_of(entry)->extents.count];
    for (int i = 0, count = tvm_ops_executor_shape(plan, entry->port_count, extents); i < count; i++)
        if (extents[i] < 1 || extents[i] > MAX_EXTENT)
            return FAIL(entry, BAD_ARGUMENT, "at this size an axis of the layer's output would have %lld cells",
                        (long long)extents[i]);
    return FAIL(entry, BAD_ARGUMENT, "%s", plan->message);
}

static int plan_call(const Entry *entry, const int64_t *size, int threads, Plan *plan, void *tables) {
    int error = begin_plan(entry, threads, plan);
    if (error) return error;
    if (entry->argument_count && !size) return FAIL(entry, BAD_ARGUMENT, "size is NULL");
    for (int i = 0; i < entry->argument_count; i++)
        if (size[i] < 1 || size[i] > MAX_EXTENT)
            return FAIL(entry, BAD_ARGUMENT, "size[%d] must be from 1 to 2^31 - 1, not %lld", i, (long long)size[i]);
    /* With any size, a weight that was packed for another kernel is packed again, into scratch. */
    plan->prepacked = !entry->argument_count;
    error = tvm_ops_executor_plan(plan, size, tables);
    return error ? refuse(entry, plan, error) : OK;
}

/* The plan's tables last until the caller returns. */
#define PLAN_CALL(entry, size, threads, plan) \
    plan_call(entry, size, threads, plan, __builtin_alloca(tvm_ops_executor_plan_bytes(entry->program)))

int shape_of_tensor(const Entry *entry, const int64_t *size, const char *tensor, int64_t *shape) {
    Plan plan;
    int error = shape ? PLAN_CALL(entry, size, 1, &plan) : FAIL(entry, BAD_ARGUMENT, "shape is NULL");
    for (int i = 0; !error && i < entry->port_count; i++)
        if (tensor ? !strcmp(tensor, entry->ports[i].name) : i == entry->input_count) {
            Shape found = shape_of(&plan, i);
            memcpy(shape, found.sizes, BUNDLE_RANK * sizeof *shape);
            return OK;
        }
    return error ? error : FAIL(entry, BAD_ARGUMENT, "it has no tensor named %.100s", tensor);
}

size_t scratch_bytes_of(const Entry *entry, const int64_t *size, int threads) {
    Plan plan;
    return PLAN_CALL(entry, size, threads, &plan) ? 0 : plan.workspace_bytes;
}

/* A packed weight is this header, one kernel's form, and then the weight itself, which every kernel takes too. */
typedef struct { const Kernel *kernel; size_t form_bytes; } PackedHeader;

static Span packed_span(const Entry *entry, const Plan *plan, const void *packed, size_t form_bytes) {
    size_t plain_bytes = span_of(entry, plan, step_of(entry)->weight, NULL).bytes;
    return (Span){"packed", packed, 2 * ALIGNMENT + rounded(form_bytes, ALIGNMENT) + plain_bytes, 1};
}

size_t packed_bytes_of(const Entry *entry, const int64_t *size) {
    Plan plan;
    return PLAN_CALL(entry, size, 1, &plan) ? 0 : packed_span(entry, &plan, NULL, plan.choices->measured[PACKED]).bytes;
}

/* Checks the spans, and allocates the workspace if there is no scratch. */
static int provide(const Entry *entry, const Plan *plan, const Span *spans, int count, int written, void *scratch,
                   size_t scratch_bytes, Memory *memory) {
    int error = check_spans(entry, spans, count, written, (Span){"scratch", scratch, scratch_bytes, 1}, plan);
    if (error || (memory->workspace = scratch ? scratch : malloc(plan->workspace_bytes))) return error;
    return FAIL(entry, OUT_OF_MEMORY, "cannot allocate %lld bytes of scratch", (long long)plan->workspace_bytes);
}

int pack_weight(const Entry *entry, const int64_t *size, const void *weight, void *packed, void *scratch,
                size_t scratch_bytes, int threads) {
    Plan plan;
    Memory memory = {0};
    int error = PLAN_CALL(entry, size, threads, &plan);
    if (error) return error;
    PackedHeader header = {plan.choices->kernel, plan.choices->measured[PACKED]};
    Span spans[] = {span_of(entry, &plan, step_of(entry)->weight, weight),
                    packed_span(entry, &plan, packed, header.form_bytes)};
    if ((error = provide(entry, &plan, spans, 2, 1, scratch, scratch_bytes, &memory))) return error;
    char *form = aligned(packed) + ALIGNMENT;
    tvm_ops_executor_pack(&plan, &memory, 0, weight, form);
    memcpy(form + rounded(header.form_bytes, ALIGNMENT), weight, spans[0].bytes);
    *(PackedHeader *)aligned(packed) = header;
    if (!scratch) free(memory.workspace);
    return OK;
}

static void zero_fill_lanes(const Port *port, Shape shape, size_t bytes, char *data) {
    const int64_t *sizes = shape.sizes;
    size_t vector = sizes[5] * port->item_bytes, unused = port->fill * port->item_bytes;
    for (int64_t sample = 1; sample <= sizes[0]; sample++)
        for (int64_t voxel = 0; voxel < sizes[2] * sizes[3] * sizes[4]; voxel++)
            memset(data + sample * (bytes / sizes[0]) - voxel * vector - unused, 0, unused);
}

static int run_plan(const Entry *entry, const Plan *plan, void **operands, void *scratch, size_t scratch_bytes) {
    int count = entry->port_count, weight = step_of(entry)->weight, error;
    Span spans[count];
    for (int i = 0; i < count; i++) spans[i] = span_of(entry, plan, i, operands[i]);
    Kept form = {.users = 1}, *kept = &form; /* as its user, we keep the executor from replacing it */
    if (weight >= 0) {
        if (!operands[weight]) return FAIL(entry, BAD_ARGUMENT, "packed is NULL");
        const PackedHeader *header = (const PackedHeader *)aligned(operands[weight]);
        if ((size_t)header->kernel - (size_t)entry->kernels >= entry->kernel_count * sizeof(Kernel))
            return FAIL(entry, BAD_ARGUMENT, "packed was not filled by this function's _pack, or was moved");
        spans[weight] = packed_span(entry, plan, operands[weight], header->form_bytes);
        form.form = header->kernel->form;
        form.packed = (char *)header + ALIGNMENT;
        operands[weight] = form.packed + rounded(header->form_bytes, ALIGNMENT);
    }
    Memory memory = {(const void **)operands, operands + entry->input_count, NULL, &kept};
    if ((error = provide(entry, plan, spans, count, entry->input_count, scratch, scratch_bytes, &memory))) return error;

    for (int i = entry->input_count; i < count; i++)
        if (entry->ports[i].fill) zero_fill_lanes(&entry->ports[i], shape_of(plan, i), spans[i].bytes, operands[i]);
    if (tvm_ops_executor_run(plan, &memory, 0, 1, NULL) == INDEX_OUT_OF_RANGE)
        error = FAIL(entry, BAD_ARGUMENT, "indices are out of range: pass those of the forward pass");
    if (!scratch) free(memory.workspace);
    return error;
}

static int renew(const Entry *entry, const int64_t *size, int threads, LastPlan *last) {
    int same = last->is_valid && last->plan.threads == (threads ? threads : default_threads());
    for (int i = 0; same && i < entry->argument_count; i++) same = size && size[i] == last->size[i];
    if (same) return OK;
    if (!last->tables && !(last->tables = malloc(tvm_ops_executor_plan_bytes(entry->program))))
        return FAIL(entry, OUT_OF_MEMORY, "cannot allocate the call's plan");
    int error = plan_call(entry, size, threads, &last->plan, last->tables);
    for (int i = 0; !error && i < entry->argument_count; i++) last->size[i] = size[i];
    last->is_valid = !error;
    return error;
}

int run_function(const Entry *entry, const int64_t *size, void **operands, void *scratch, size_t scratch_bytes,
                 int threads) {
    Plan own;
    LastPlan *last = __atomic_exchange_n(&entry->last->in_use, 1, __ATOMIC_ACQUIRE) ? NULL : entry->last;
    int error = last ? renew(entry, size, threads, last) : PLAN_CALL(entry, size, threads, &own);
    if (!error) error = run_plan(entry, last ? &last->plan : &own, operands, scratch, scratch_bytes);
    if (last) __atomic_store_n(&last->in_use, 0, __ATOMIC_RELEASE);
    return error;
}
