/* executor.h describes it. */
#define _GNU_SOURCE
#include "executor.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "launch.h"

/* The most that is kept has room for 256 by 256 channels in tiles of 2x2x2: 16 MiB, and some padding. */
enum { LENT_FROM_BYTES = 1 << 20, MOST_KEPT_BYTES = 18 << 20, LARGE_CALL_BYTES = 256 << 20 };
static const int64_t OVERFLOWED = INT64_MIN; /* and so is whatever follows from it */

#define TABLE(type, plan, name) ITEMS(type, (plan)->program, (plan)->program->name)

int tvm_ops_executor_format(void) { return EXECUTOR_FORMAT; }

/* Sizes */

static int64_t evaluate(const Formula *formula, const int64_t *arguments, const int64_t *numbers) {
    if (formula->kind == ARGUMENT) return arguments[formula->first];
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

static int work_out_numbers(Plan *plan, const int64_t *arguments) {
    const Program *program = plan->program;
    int64_t *numbers = plan->numbers, overflowed = 0;
    for (int i = 0; i < program->formulas.count; i++)
        overflowed |= (numbers[i] = evaluate(&TABLE(Formula, plan, formulas)[i], arguments, numbers)) == OVERFLOWED;
    for (int i = 0; i < program->requirements.count; i++) {
        const Requirement *each = &TABLE(Requirement, plan, requirements)[i];
        long long left = numbers[each->left], right = numbers[each->right];
        if (left != OVERFLOWED && right != OVERFLOWED && (each->equal ? left != right : left > right)) {
            const char *failure = (const char *)program + each->failure;
            snprintf(plan->message, plan->message_bytes, "%s (%lld against %lld)", failure, left, right);
            return REFUSED;
        }
    }
    if (overflowed) snprintf(plan->message, plan->message_bytes, "there would be too many elements");
    return overflowed ? REFUSED : PLANNED;
}

static int gather(const Plan *plan, List list, int64_t *values) {
    for (int i = 0; i < list.count; i++) values[i] = plan->numbers[ITEMS(Number, plan->program, list)[i]];
    return list.count;
}

int tvm_ops_executor_shape(const Plan *plan, int number, int64_t *sizes) {
    return gather(plan, TABLE(List, plan, shapes)[number], sizes);
}

/* Kernels */

static int is_reserved(const Plan *plan, const int64_t *extents, int count) {
    for (int i = 0; i < plan->program->reserved.count; i++) {
        List each = TABLE(List, plan, reserved)[i];
        if (each.count == count && !memcmp(ITEMS(int64_t, plan->program, each), extents, count * sizeof *extents))
            return 1;
    }
    return 0;
}

static void try_variant(Plan *plan, const Variant *variant) {
    Choice *choice = &plan->choices[variant->step];
    if (choice->kernel || variant->machine != plan->machine) return;
    for (int i = 0; i < variant->conditions.count; i++)
        if (plan->numbers[ITEMS(Number, plan->program, variant->conditions)[i]] < 0) return;
    const Step *step = &TABLE(Step, plan, steps)[variant->step];
    int64_t extents[step->extents.count];
    if (variant->exact != is_reserved(plan, extents, gather(plan, step->extents, extents))) return;
    choice->kernel = &plan->kernels[variant->kernel];
    if (choice->kernel->measure) choice->kernel->measure(extents, choice->measured);
    choice->threads = choice->measured[WORK] < plan->program->parallel_from_work ? 1 : plan->threads;
}

static int choose_kernels(Plan *plan) {
    memset(plan->choices, 0, plan->program->steps.count * sizeof(Choice));
    for (int i = 0; i < plan->program->variants.count; i++) try_variant(plan, &TABLE(Variant, plan, variants)[i]);
    for (int i = 0; i < plan->program->steps.count; i++)
        if (!plan->choices[i].kernel) return LACKS_KERNELS;
    return PLANNED;
}

static int64_t scratch_bytes(const Choice *choice) {
    return rounded(choice->measured[SHARED] + choice->threads * choice->measured[PER_THREAD], ALIGNMENT);
}

/* Memory */

/* After the buffers' blocks comes one for each step: its scratch, and then room to pack its weight. `region` is the
   number of the buffer that a block lies in, or this. */
enum { WORKSPACE = -1 };
typedef struct Block { int64_t bytes, offset; int first, last, region; } Block;

static int64_t block_count(const Program *program) { return program->buffers.count + program->steps.count; }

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
    for (Block *each = plan->blocks; each < plan->blocks + block_count(plan->program); each++)
        if (each->region == WORKSPACE && each->last < step) order[count++] = each;
    if (count > 1) qsort(order, count, sizeof *order, compare);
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

/* A large output serves as workspace until it is first written, which saves memory and its page faults. The largest
   blocks go first. But a brief one, such as a packed weight, may then lift a skip connection, so the order of bytes
   times steps is tried too. */
static void plan_memory(Plan *plan) {
    const Buffer *buffers = TABLE(Buffer, plan, buffers);
    int buffer_count = plan->program->buffers.count, step_count = plan->program->steps.count;
    for (int i = 0; i < buffer_count; i++)
        plan->blocks[i] = (Block){rounded(plan->numbers[buffers[i].bytes], ALIGNMENT), 0, buffers[i].first,
                                  buffers[i].last, buffers[i].home == WORKING ? WORKSPACE : i};
    for (int i = 0; i < step_count; i++) {
        int64_t bytes = scratch_bytes(&plan->choices[i]) + (plan->prepacked ? 0 : plan->choices[i].measured[PACKED]);
        plan->blocks[buffer_count + i] = (Block){rounded(bytes, ALIGNMENT), 0, i, i, WORKSPACE};
    }
    for (int i = 0; i < buffer_count; i++) {
        int64_t bytes = plan->numbers[buffers[i].bytes];
        if (buffers[i].home == OUTPUT && bytes >= LENT_FROM_BYTES)
            place(plan, i, buffers[i].first, plan->aligned ? bytes : bytes - ALIGNMENT, by_falling_size);
    }
    int64_t other = step_count > 1 ? place(plan, WORKSPACE, step_count, INT64_MAX, by_falling_area) : INT64_MAX;
    int64_t bytes = place(plan, WORKSPACE, step_count, INT64_MAX, by_falling_size);
    if (other < bytes) bytes = place(plan, WORKSPACE, step_count, INT64_MAX, by_falling_area);
    plan->workspace_bytes = bytes + ALIGNMENT;
}

size_t tvm_ops_executor_plan_bytes(const Program *program) {
    return program->formulas.count * sizeof(int64_t) + program->steps.count * sizeof(Choice) +
           block_count(program) * (sizeof(Block) + sizeof(Block *));
}

int tvm_ops_executor_plan(Plan *plan, const int64_t *arguments, void *tables) {
    plan->numbers = tables;
    plan->choices = (Choice *)(plan->numbers + plan->program->formulas.count);
    plan->blocks = (Block *)(plan->choices + plan->program->steps.count);
    plan->order = (Block **)(plan->blocks + block_count(plan->program));
    int status = work_out_numbers(plan, arguments);
    if (status == PLANNED) status = choose_kernels(plan);
    if (status == PLANNED) plan_memory(plan);
    return status;
}

static char *address_of_block(const Plan *plan, const Memory *memory, int number) {
    const Block *block = &plan->blocks[number];
    void *region = block->region == WORKSPACE ? memory->workspace
                                              : memory->outputs[TABLE(Buffer, plan, buffers)[block->region].at];
    return (char *)rounded((int64_t)region, ALIGNMENT) + block->offset;
}

static char *scratch_of(const Plan *plan, const Memory *memory, int step) {
    return address_of_block(plan, memory, plan->program->buffers.count + step);
}

static void *address_of(const Plan *plan, const Memory *memory, int number) {
    const Buffer *buffer = &TABLE(Buffer, plan, buffers)[number];
    switch (buffer->home) {
        case INPUT: return (void *)memory->inputs[buffer->at];
        case OUTPUT: return memory->outputs[buffer->at];
        case STORED: return (char *)plan->program + buffer->at;
        default: return address_of_block(plan, memory, number);
    }
}

void tvm_ops_executor_operands(const Plan *plan, const Memory *memory, int step, void **operands) {
    List buffers = TABLE(Step, plan, steps)[step].operands;
    for (int i = 0; i < buffers.count; i++)
        operands[i] = address_of(plan, memory, ITEMS(int64_t, plan->program, buffers)[i]);
}

/* Packed weights */

int tvm_ops_executor_pack(const Plan *plan, const Memory *memory, int step, const void *weight, void *packed) {
    const Choice *choice = &plan->choices[step];
    List numbers = TABLE(Step, plan, steps)[step].extents;
    int64_t extents[numbers.count];
    gather(plan, numbers, extents);
    return choice->kernel->pack(scratch_of(plan, memory, step), choice->threads, extents, (void *)weight, packed);
}

/* Winograd's form is up to eight times its weight, and a large one comes from memory whether it was kept or has just
   been packed. A weight that may change also costs a copy, and a comparison in each call. Quantising one takes longer
   than reading it, and leaves half as much. A call with a large workspace is short of memory, and so long that packing
   hardly shows. */
static int is_worth_keeping(const Plan *plan, const Kept *kept, const Kernel *kernel, int64_t packed_bytes,
                            int64_t plain_bytes) {
    if (kept->may_change) return packed_bytes <= MOST_KEPT_BYTES / 4;
    if (!strcmp(kernel->algorithm, "winograd_half")) return 1;
    int64_t most = plan->workspace_bytes < LARGE_CALL_BYTES ? MOST_KEPT_BYTES : MOST_KEPT_BYTES / 4;
    return packed_bytes <= most || packed_bytes <= plain_bytes + plain_bytes / 4;
}

static int exchange(int64_t *users, int64_t from, int64_t to) {
    return __atomic_compare_exchange_n(users, &from, to, 0, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
}

static void release(Kept *kept) { __atomic_fetch_sub(&kept->users, 1, __ATOMIC_RELEASE); }

void tvm_ops_executor_free(Kept *kept) {
    if (kept->packed) unmap_pages(kept->packed, kept->bytes);
    kept->packed = NULL;
    kept->bytes = kept->form = 0;
}

/* Whether the caller has become a user of the step's kept form. It never waits, which a forked child might do for
   ever: a call that meets another's use of a different form packs its own. */
static int acquire(const Plan *plan, const Memory *memory, int step, const void *weight, size_t bytes, int *status) {
    Kept *kept = memory->kept[step];
    const Choice *choice = &plan->choices[step];
    size_t packed_bytes = rounded(choice->measured[PACKED], ALIGNMENT), copied = kept->may_change ? bytes : 0;
    int64_t users;
    do users = __atomic_load_n(&kept->users, __ATOMIC_ACQUIRE);
    while (users >= 0 && !exchange(&kept->users, users, users + 1));
    if (users < 0) return 0;
    int fits = kept->bytes == packed_bytes + copied;
    if (kept->form == choice->kernel->form && (!copied || (fits && !memcmp(kept->packed + packed_bytes, weight, copied))))
        return 1;
    if (!is_worth_keeping(plan, kept, choice->kernel, packed_bytes, bytes) || !exchange(&kept->users, 1, -1))
        return release(kept), 0;
    if (!fits) {
        tvm_ops_executor_free(kept);
        if ((kept->packed = map_pages(packed_bytes + copied))) kept->bytes = packed_bytes + copied;
    }
    int filled = kept->packed != NULL;
    if (filled && copied) weight = memcpy(kept->packed + packed_bytes, weight, copied);
    if (filled) *status = tvm_ops_executor_pack(plan, memory, step, weight, kept->packed);
    kept->form = filled && !*status ? choice->kernel->form : 0;
    __atomic_store_n(&kept->users, filled, __ATOMIC_RELEASE);
    return filled;
}

/* Running */

/* A kernel takes each operand as an argument. It is passed the most that any takes, and ignores the rest. */
enum { MOST_OPERANDS = 40 }; /* as in encoding.py */
#define EIGHT(array, at) array[at], array[at + 1], array[at + 2], array[at + 3], \
                         array[at + 4], array[at + 5], array[at + 6], array[at + 7]
#define FORTY(array) EIGHT(array, 0), EIGHT(array, 8), EIGHT(array, 16), EIGHT(array, 24), EIGHT(array, 32)
#define EIGHT_POINTERS void *, void *, void *, void *, void *, void *, void *, void *
typedef int (*Run)(void *scratch, int threads, const int64_t *extents, EIGHT_POINTERS, EIGHT_POINTERS, EIGHT_POINTERS,
                   EIGHT_POINTERS, EIGHT_POINTERS);

static int run_step(const Plan *plan, const Memory *memory, int number) {
    const Step *step = &TABLE(Step, plan, steps)[number];
    const Choice *choice = &plan->choices[number];
    char *scratch = scratch_of(plan, memory, number);
    int64_t extents[step->extents.count];
    void *operands[MOST_OPERANDS] = {0};
    int status = 0, held = 0;
    gather(plan, step->extents, extents);
    tvm_ops_executor_operands(plan, memory, number, operands);
    if (step->weight >= 0) {
        const Buffer *buffer = &TABLE(Buffer, plan, buffers)[ITEMS(int64_t, plan->program, step->operands)[step->weight]];
        void *weight = operands[step->weight], **packed = &operands[step->operands.count];
        held = memory->kept[number] && acquire(plan, memory, number, weight, plan->numbers[buffer->bytes], &status);
        *packed = held ? memory->kept[number]->packed : scratch + scratch_bytes(choice);
        if (!held) status = tvm_ops_executor_pack(plan, memory, number, weight, *packed);
        else if (buffer->home == STORED) release_pages(weight, plan->numbers[buffer->bytes]);
    }
    if (!status) status = ((Run)choice->kernel->run)(scratch, choice->threads, extents, FORTY(operands));
    if (held) release(memory->kept[number]);
    return status;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

int tvm_ops_executor_run(const Plan *plan, const Memory *memory, int first, int end, double *seconds) {
    int status = 0;
    for (int step = first; !status && step < end; step++) {
        double start = seconds ? now() : 0;
        /* A short kernel does not look for Ctrl-C itself. */
        status = step > first && is_interrupted() ? TVM_OPS_INTERRUPTED : run_step(plan, memory, step);
        if (seconds) seconds[step] = now() - start;
    }
    return status;
}
