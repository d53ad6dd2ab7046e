/* A model library's C interface: checks a call, picks its kernels, plans its memory, and runs the steps. */
#define _GNU_SOURCE
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include "launch.h"
#include "model.h"

enum { OK, BAD_ARGUMENT, UNSUPPORTED_CPU, OUT_OF_MEMORY }; /* as in model.template.h */
enum { ALIGNMENT = 64, PAGE = 4096, MAX_THREADS = 1024, LENT_FROM_BYTES = 1 << 20 };
enum { PACKED, SHARED, PER_THREAD, WORK };
static const int64_t MAX_EXTENT = 2147483647;
static const int64_t OVERFLOWED = INT64_MIN; /* and so is whatever follows from it */

static __thread const Model *model;
static __thread char message[1024];

void tvm_ops_model_choose(const Model *chosen) { model = chosen; }

const char *tvm_ops_model_error(void) { return message; }

/* Adds to the message. */
static int say(int code, const char *format, ...) {
    va_list values;
    va_start(values, format);
    size_t used = strlen(message);
    vsnprintf(message + used, sizeof message - used, format, values);
    va_end(values);
    return code;
}

#define FAIL(code, ...) (message[0] = 0, say(code, __VA_ARGS__))

static void say_shape(const Shape *shape) {
    for (int axis = 0; axis < shape->rank; axis++) say(0, axis ? ", %lld" : "(%lld", (long long)shape->sizes[axis]);
    say(0, shape->rank == 1 ? ",)" : shape->rank ? ")" : "()");
}

static int refuse(const Shape *shapes) {
    FAIL(0, "the model cannot take ");
    for (int i = 0; i < model->input_count; i++) {
        say(0, "%sinput %s of shape ", i ? " and " : "", model->input_names[i]);
        say_shape(&shapes[i]);
    }
    return say(BAD_ARGUMENT, ": ");
}

static int64_t rounded(int64_t value, int64_t step) { return (value + step - 1) / step * step; }

static char *new_pages(size_t bytes) {
    char *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return NULL;
    madvise(start, bytes, MADV_HUGEPAGE);
    return start;
}

/* The best of the library's that this CPU runs, or -1. */
static int choose_machine(void) {
    for (int i = 0; i < model->machines.count; i++)
        if (cpu_runs(model->machines.items[i])) return model->machines.items[i];
    cpu_explain(message, sizeof message);
    return -1;
}

const char *tvm_ops_model_instructions(void) {
    int machine = choose_machine();
    return machine < 0 ? NULL : cpu_isa_of(machine);
}

/* Planning */

/* `region` is the number of the buffer that it lies in, or this. */
enum { WORKSPACE = -1 };
typedef struct { int64_t bytes, offset; int first, last, region; } Block;
typedef struct { const Variant *variant; int threads; int64_t measured[4]; } Choice;

/* What follows from a call's shapes and threads. After the buffers' blocks comes one of scratch for each step. */
typedef struct { int64_t *numbers, workspace_bytes; Block *blocks, **order; Choice *choices; } Plan;

static int check_shapes(const Shape *shapes) {
    if (!shapes) return FAIL(BAD_ARGUMENT, "shapes is NULL");
    for (int i = 0; i < model->input_count; i++) {
        const Shape *given = &shapes[i], *own = &model->inputs[i].shape;
        if (given->rank != own->rank)
            return FAIL(BAD_ARGUMENT, "input %s cannot have %d axes", model->input_texts[i], given->rank);
        for (int axis = 0; axis < own->rank; axis++) {
            int64_t size = given->sizes[axis];
            if (own->sizes[axis] < 0 ? size < 1 || size > MAX_EXTENT : size != own->sizes[axis]) {
                FAIL(0, "input %s cannot have shape ", model->input_texts[i]);
                say_shape(given);
                return BAD_ARGUMENT;
            }
        }
    }
    return OK;
}

static int64_t evaluate(const Formula *formula, const Shape *shapes, const int64_t *numbers) {
    if (formula->kind == ARGUMENT) return shapes[formula->first].sizes[formula->second];
    if (formula->kind == CONSTANT) return formula->first;
    int64_t a = numbers[formula->first], b = numbers[formula->second], result;
    if (a == OVERFLOWED || b == OVERFLOWED) return OVERFLOWED;
    switch (formula->kind) {
        case SUM: return __builtin_add_overflow(a, b, &result) ? OVERFLOWED : result;
        case PRODUCT: return __builtin_mul_overflow(a, b, &result) ? OVERFLOWED : result;
        case QUOTIENT: return b < 1 ? OVERFLOWED : a / b - (a % b < 0);
        default: return a < b ? a : b;
    }
}

static int work_out_numbers(const Shape *shapes, int64_t *numbers) {
    int overflowed = 0;
    for (int i = 0; i < model->formula_count; i++)
        overflowed |= (numbers[i] = evaluate(&model->formulas[i], shapes, numbers)) == OVERFLOWED;
    for (int i = 0; i < model->requirement_count; i++) {
        const Requirement *each = &model->requirements[i];
        long long left = numbers[each->left], right = numbers[each->right];
        if (left != OVERFLOWED && right != OVERFLOWED && (each->equal ? left != right : left > right))
            return say(refuse(shapes), "%s (%lld against %lld)", each->failure, left, right);
    }
    return overflowed ? say(refuse(shapes), "there would be too many elements") : OK;
}

static const Variant *choose_variant(const Step *step, int machine, const int64_t *numbers) {
    const Variant *found = NULL;
    for (const Variant *each = step->variants; each < step->variants + step->variant_count; each++) {
        int serves = each->machine == machine;
        for (int i = 0; serves && i < each->conditions.count; i++) serves = numbers[each->conditions.items[i]] >= 0;
        if (serves) found = each;
        if (serves && numbers[step->volume] >= each->least) break;
    }
    return found;
}

static void gather(const List *list, const int64_t *numbers, int64_t *values) {
    for (int i = 0; i < list->count; i++) values[i] = numbers[list->items[i]];
}

static Shape shape_of(const List *list, const int64_t *numbers) {
    Shape shape = {list->count};
    gather(list, numbers, shape.sizes);
    return shape;
}

static int64_t scratch_bytes(const int64_t *measured, int threads) {
    return rounded(measured[SHARED] + threads * measured[PER_THREAD], ALIGNMENT);
}

static int by_falling_size(const void *first, const void *second) {
    const Block *a = *(Block *const *)first, *b = *(Block *const *)second;
    return a->bytes != b->bytes ? (a->bytes < b->bytes ? 1 : -1) : (a > b) - (a < b);
}

static double area(const Block *block) { return (double)block->bytes * (block->last - block->first + 1); }

static int by_falling_area(const void *first, const void *second) {
    double a = area(*(Block *const *)first), b = area(*(Block *const *)second);
    return a != b ? (a < b ? 1 : -1) : by_falling_size(first, second);
}

/* Places in that order the blocks that end before a step and that no other region holds, each as low as it fits
   within `room` bytes. Those placed stay sorted by offset. Returns the bytes that they span. */
static int64_t place(const Plan *plan, int region, int step, int64_t room, int (*compare)(const void *, const void *)) {
    Block **order = plan->order;
    int count = 0, placed = 0;
    int64_t end = 0;
    for (Block *each = plan->blocks; each < plan->blocks + model->buffer_count + model->step_count; each++)
        if (each->region == WORKSPACE && each->last < step) order[count++] = each;
    qsort(order, count, sizeof *order, compare);
    for (int next = 0; next < count; next++) {
        Block *block = order[next];
        block->offset = 0;
        for (int i = 0; i < placed && order[i]->offset < block->offset + block->bytes; i++) {
            int64_t past = order[i]->offset + order[i]->bytes;
            if (order[i]->first <= block->last && block->first <= order[i]->last && past > block->offset)
                block->offset = past;
        }
        if (block->offset + block->bytes > room) continue;
        int at = placed++;
        for (; at && order[at - 1]->offset > block->offset; at--) order[at] = order[at - 1];
        order[at] = block;
        block->region = region;
        if (block->offset + block->bytes > end) end = block->offset + block->bytes;
    }
    return end;
}

/* As in graph/memory_plan.py. A large output serves as workspace until it is first written, which saves memory
   and its page faults. The rest takes the better of two orders. */
static void place_all(Plan *plan) {
    for (int i = 0; i < model->buffer_count; i++) {
        const Buffer *buffer = &model->buffers[i];
        int64_t bytes = plan->numbers[buffer->bytes];
        if (buffer->home == OUTPUT && bytes >= LENT_FROM_BYTES)
            place(plan, i, buffer->first, bytes - ALIGNMENT, by_falling_size);
    }
    int64_t other = place(plan, WORKSPACE, model->step_count, INT64_MAX, by_falling_area);
    int64_t bytes = place(plan, WORKSPACE, model->step_count, INT64_MAX, by_falling_size);
    if (other < bytes) bytes = place(plan, WORKSPACE, model->step_count, INT64_MAX, by_falling_area);
    plan->workspace_bytes = bytes + ALIGNMENT;
}

/* Free `plan->numbers` afterwards, whatever it returns. */
static int make_plan(const Shape *shapes, int threads, Plan *plan) {
    int machine = choose_machine(), blocks = model->buffer_count + model->step_count, error;
    if (machine < 0) return UNSUPPORTED_CPU;
    if (threads < 0 || threads > MAX_THREADS)
        return FAIL(BAD_ARGUMENT, "threads must be from 0 to %d, not %d", MAX_THREADS, threads);
    if ((error = check_shapes(shapes))) return error;
    plan->numbers = calloc(1, model->formula_count * sizeof(int64_t) + blocks * (sizeof(Block) + sizeof(Block *)) +
                                  model->step_count * sizeof(Choice));
    if (!plan->numbers) return FAIL(OUT_OF_MEMORY, "cannot allocate the call's plan");
    plan->blocks = (Block *)(plan->numbers + model->formula_count);
    plan->order = (Block **)(plan->blocks + blocks);
    plan->choices = (Choice *)(plan->order + blocks);
    if ((error = work_out_numbers(shapes, plan->numbers))) return error;

    for (int i = 0; i < model->buffer_count; i++) {
        const Buffer *buffer = &model->buffers[i];
        plan->blocks[i] = (Block){rounded(plan->numbers[buffer->bytes], ALIGNMENT), 0, buffer->first, buffer->last,
                                  buffer->home == WORKING ? WORKSPACE : i};
    }
    for (int i = 0; i < model->step_count; i++) {
        const Step *step = &model->steps[i];
        Choice *choice = &plan->choices[i];
        int64_t extents[step->extents.count];
        if (!(choice->variant = choose_variant(step, machine, plan->numbers)))
            return say(refuse(shapes), "the library holds no kernel for node %s at this size", step->name);
        gather(&step->extents, plan->numbers, extents);
        choice->variant->kernel->measure(extents, choice->measured);
        choice->threads = choice->measured[WORK] < model->parallel_from_work ? 1 : threads ? threads : default_threads();
        int64_t bytes = scratch_bytes(choice->measured, choice->threads) + choice->measured[PACKED];
        plan->blocks[model->buffer_count + i] = (Block){rounded(bytes, ALIGNMENT), 0, i, i, WORKSPACE};
    }
    place_all(plan);
    return OK;
}

int tvm_ops_model_ask(const Shape *shapes, int threads, Shape *output_shapes, size_t *workspace_bytes) {
    Plan plan = {0};
    int error = make_plan(shapes, threads, &plan);
    for (int i = 0; !error && output_shapes && i < model->output_count; i++)
        output_shapes[i] = shape_of(&model->output_shapes[i], plan.numbers);
    if (!error && workspace_bytes) *workspace_bytes = plan.workspace_bytes;
    free(plan.numbers);
    return error;
}

/* Packed weights */

typedef struct { char *scratch; int threads; const int64_t *extents; } Setting;

/* As in packing.py. */
static int is_worth_keeping(int64_t packed_bytes, int64_t plain_bytes) {
    return packed_bytes <= model->most_kept_bytes || packed_bytes <= plain_bytes + plain_bytes / 4;
}

static int exchange(int *users, int from, int to) {
    return __atomic_compare_exchange_n(users, &from, to, 0, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
}

static void release(Kept *kept) { __atomic_fetch_sub(&kept->users, 1, __ATOMIC_RELEASE); }

/* Whether the caller has become a user of this kernel's form. It never waits: a call that meets another's use of
   a different form packs its own. */
static int acquire(Kept *kept, const Kernel *kernel, size_t bytes, void *weight, const Setting *setting, int *status) {
    int users;
    do users = __atomic_load_n(&kept->users, __ATOMIC_ACQUIRE);
    while (users >= 0 && !exchange(&kept->users, users, users + 1));
    if (users < 0) return 0;
    if (kept->kernel == kernel) return 1;
    if (!exchange(&kept->users, 1, -1)) return release(kept), 0;
    if (kept->bytes != bytes) {
        if (kept->form) munmap(kept->form, kept->bytes);
        kept->form = new_pages(bytes);
        kept->bytes = kept->form ? bytes : 0;
    }
    int filled = kept->form != NULL;
    if (filled) *status = kernel->pack(setting->scratch, setting->threads, setting->extents, weight, kept->form);
    kept->kernel = filled && !*status ? kernel : NULL;
    __atomic_store_n(&kept->users, filled, __ATOMIC_RELEASE);
    return filled;
}

/* They are pages of the library's file, and come back if they are read again. */
static void drop_pages(const void *start, int64_t bytes) {
    int64_t first = rounded((int64_t)start, PAGE), last = ((int64_t)start + bytes) / PAGE * PAGE;
    if (first < last) madvise((void *)first, last - first, MADV_DONTNEED);
}

/* Running */

static int run_kernel(const Step *step, const Kernel *kernel, const int64_t *measured, Kept *kept,
                      void **operands, const int64_t *numbers, const Setting *setting) {
    int status = 0, held = 0;
    if (step->weight >= 0) {
        const Buffer *buffer = &model->buffers[step->operands.items[step->weight]];
        void *weight = operands[step->weight], **packed = &operands[step->operands.count];
        if (buffer->home == STORED && is_worth_keeping(measured[PACKED], numbers[buffer->bytes]))
            held = acquire(kept, kernel, measured[PACKED], weight, setting, &status);
        *packed = held ? kept->form : setting->scratch + scratch_bytes(measured, setting->threads);
        if (held) drop_pages(weight, numbers[buffer->bytes]);
        else status = kernel->pack(setting->scratch, setting->threads, setting->extents, weight, *packed);
    }
    if (!status) status = kernel->run(setting->scratch, setting->threads, setting->extents, operands);
    if (held) release(kept);
    return status;
}

typedef struct { const void *const *inputs; void *const *outputs; char *workspace; } Memory;

static char *address_in(const Memory *memory, const Block *block) {
    void *region = block->region == WORKSPACE ? memory->workspace : memory->outputs[model->buffers[block->region].at];
    return (char *)rounded((int64_t)region, ALIGNMENT) + block->offset;
}

static void *address_of(int number, const Plan *plan, const Memory *memory) {
    const Buffer *buffer = &model->buffers[number];
    switch (buffer->home) {
        case INPUT: return (void *)memory->inputs[buffer->at];
        case OUTPUT: return memory->outputs[buffer->at];
        case STORED: return (void *)(model->weights + buffer->at);
        default: return address_in(memory, &plan->blocks[number]);
    }
}

static int run_step(int number, const Plan *plan, const Memory *memory) {
    const Step *step = &model->steps[number];
    const Choice *choice = &plan->choices[number];
    int64_t extents[step->extents.count];
    void *addresses[step->operands.count + 1]; /* and the packed weight */
    gather(&step->extents, plan->numbers, extents);
    for (int i = 0; i < step->operands.count; i++) addresses[i] = address_of(step->operands.items[i], plan, memory);
    Setting setting = {address_in(memory, &plan->blocks[model->buffer_count + number]), choice->threads, extents};
    int status = run_kernel(step, choice->variant->kernel, choice->measured, &model->kept[number], addresses, plan->numbers, &setting);
    return status == TVM_OPS_INTERRUPTED ? status : OK;
}

typedef struct { const char *role, *name; size_t start, bytes, item; } Span;

static Span span_of(const char *role, const Port *port, const void *start, const Shape *shape) {
    Span span = {role, port->name, (size_t)start, port->item_bytes, port->item_bytes};
    for (int axis = 0; axis < shape->rank; axis++) span.bytes *= shape->sizes[axis];
    return span;
}

static int check_memory(const Shape *shapes, const Memory *memory, size_t workspace_bytes, const Plan *plan) {
    if (!memory->inputs || !memory->outputs) return FAIL(BAD_ARGUMENT, "%s is NULL", memory->inputs ? "outputs" : "inputs");
    if (memory->workspace && workspace_bytes < (size_t)plan->workspace_bytes)
        return FAIL(BAD_ARGUMENT, "the workspace has %zu bytes; expected %lld", workspace_bytes, (long long)plan->workspace_bytes);
    Span spans[model->input_count + model->output_count + 1];
    int count = 0;
    for (int i = 0; i < model->input_count; i++)
        spans[count++] = span_of("input ", &model->inputs[i], memory->inputs[i], &shapes[i]);
    for (int i = 0; i < model->output_count; i++) {
        Shape shape = shape_of(&model->output_shapes[i], plan->numbers);
        spans[count++] = span_of("output ", &model->outputs[i], memory->outputs[i], &shape);
    }
    if (memory->workspace) spans[count++] = (Span){"the workspace", "", (size_t)memory->workspace, plan->workspace_bytes, 1};
    for (const Span *each = spans; each < spans + count; each++) {
        if (!each->start) return FAIL(BAD_ARGUMENT, "%s%.200s is NULL", each->role, each->name);
        if (each->start % each->item)
            return FAIL(BAD_ARGUMENT, "%s%.200s is not aligned to its %zu-byte elements", each->role, each->name, each->item);
        for (const Span *other = spans; each >= spans + model->input_count && other < each; other++)
            if (each->start < other->start + other->bytes && other->start < each->start + each->bytes)
                return FAIL(BAD_ARGUMENT, "%s%.200s overlaps %s%.200s", each->role, each->name, other->role, other->name);
    }
    return OK;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

int tvm_ops_model_call(const Shape *shapes, const void *const *inputs, void *const *outputs, void *workspace,
                       size_t workspace_bytes, int threads, Timing *timings) {
    Plan plan = {0};
    Memory memory = {inputs, outputs, workspace};
    char *owned = NULL;
    int error = make_plan(shapes, threads, &plan);
    if (!error) error = check_memory(shapes, &memory, workspace_bytes, &plan);
    if (!error && !workspace && !(memory.workspace = owned = new_pages(plan.workspace_bytes)))
        error = FAIL(OUT_OF_MEMORY, "cannot allocate a workspace of %lld bytes", (long long)plan.workspace_bytes);
    for (int i = 0; !error && i < model->step_count; i++) {
        const Step *step = &model->steps[i];
        double start = now();
        error = run_step(i, &plan, &memory);
        if (timings)
            timings[i] = (Timing){step->name, step->operation, plan.choices[i].variant->kernel->algorithm,
                                  shape_of(&step->shape, plan.numbers), now() - start};
    }
    if (owned) munmap(owned, plan.workspace_bytes);
    free(plan.numbers);
    return error;
}
