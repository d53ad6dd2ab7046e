/* A bundle's C interface: picks each function's variant, checks arguments, and calls its kernels. */
#include <cpuid.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "bundle.h"
#include "launch.h"

enum { OK, BAD_ARGUMENT, UNSUPPORTED_CPU, OUT_OF_MEMORY }; /* as in header.template.h */
enum { ALIGNMENT = 64, MAX_THREADS = 1024 };
enum { PACKED, SHARED, PER_THREAD };

static int cpu_flags, first_isa; /* -1 if TVM_OPS_ISA names no instruction set */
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

static int cpuid_bit(unsigned leaf, unsigned subleaf, char letter, int bit) {
    unsigned words[4] = {0};
    __get_cpuid_count(leaf, subleaf, &words[0], &words[1], &words[2], &words[3]);
    return words[letter - 'a'] >> bit & 1;
}

__attribute__((constructor)) static void examine_cpu(void) {
    static const struct { int flag; unsigned leaf, subleaf; char letter; int bit; } bits[] = {
        {CPU_AVX, 1, 0, 'c', 28},       {CPU_FMA, 1, 0, 'c', 12},       {CPU_F16C, 1, 0, 'c', 29},
        {CPU_MOVBE, 1, 0, 'c', 22},     {CPU_AVX2, 7, 0, 'b', 5},       {CPU_BMI1, 7, 0, 'b', 3},
        {CPU_BMI2, 7, 0, 'b', 8},       {CPU_AVX512F, 7, 0, 'b', 16},   {CPU_AVX512DQ, 7, 0, 'b', 17},
        {CPU_AVX512CD, 7, 0, 'b', 28},  {CPU_AVX512BW, 7, 0, 'b', 30},  {CPU_AVX512VL, 7, 0, 'b', 31},
        {CPU_AVX512_VNNI, 7, 0, 'c', 11}, {CPU_AVX_VNNI, 7, 1, 'a', 4}, {CPU_AVX512_BF16, 7, 1, 'a', 5},
        {CPU_ABM, 0x80000001, 0, 'c', 5},
    };
    for (size_t i = 0; i < sizeof bits / sizeof *bits; i++)
        if (cpuid_bit(bits[i].leaf, bits[i].subleaf, bits[i].letter, bits[i].bit)) cpu_flags |= bits[i].flag;

    /* The operating system must also save the wider registers. */
    enum { OSXSAVE = 27, YMM_STATE = 0x06, ZMM_STATE = 0xe6 };
    unsigned saved = 0, high;
    if (cpuid_bit(1, 0, 'c', OSXSAVE)) __asm__ volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
    if ((saved & YMM_STATE) != YMM_STATE) cpu_flags &= ~CPU_AVX;
    if ((saved & ZMM_STATE) != ZMM_STATE) cpu_flags &= ~CPU_AVX512F;

    const char *cap = getenv("TVM_OPS_ISA");
    if (!cap || !*cap) return;
    first_isa = -1;
    for (int isa = 0; bundle_isas[isa]; isa++)
        if (!strcasecmp(cap, bundle_isas[isa])) first_isa = isa;
}

static const Variant *variant_of(const Function *function) {
    if (first_isa < 0) {
        fail(UNSUPPORTED_CPU, function, "TVM_OPS_ISA must be avx512, avx2 or generic");
        return NULL;
    }
    for (int i = 0; i < function->variant_count; i++) {
        const Machine *machine = &bundle_machines[function->variants[i].machine];
        if (machine->isa >= first_isa && !(machine->flags & ~cpu_flags)) return &function->variants[i];
    }
    fail(UNSUPPORTED_CPU, function, "the bundle holds kernels for %s, which this CPU%s does not run", bundle_held,
         first_isa ? ", as TVM_OPS_ISA caps it," : "");
    return NULL;
}

const char *bundle_isa(const Function *function) {
    const Variant *variant = variant_of(function);
    return variant ? bundle_isas[bundle_machines[variant->machine].isa] : NULL;
}

static size_t rounded(size_t value) { return (value + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }
static char *aligned(const void *pointer) { return (char *)rounded((size_t)pointer); }

/* A packed weight is this header, the best kernel's form, and then the weight itself if the literal
   kernel may need it. That is rare, so the literal kernel packs into scratch when it is called. */
typedef struct { const Variant *variant; int status; } PackedHeader;

static char *best_form(const void *packed) { return aligned(packed) + ALIGNMENT; }
static char *plain_form(const Variant *variant, const void *packed) {
    return best_form(packed) + rounded(variant->best.sizes[PACKED]);
}

size_t bundle_packed_bytes(const Function *function) {
    const Variant *variant = variant_of(function);
    if (!variant) return 0;
    size_t plain = variant->literal.run ? function->operands[function->weight].bytes : 0;
    return 2 * ALIGNMENT + rounded(variant->best.sizes[PACKED]) + plain;
}

static size_t working_bytes(const Kernel *kernel, int threads) {
    return rounded(kernel->sizes[SHARED] + threads * kernel->sizes[PER_THREAD]);
}

/* One call's variant, threads and scratch. */
typedef struct { const Variant *variant; int threads; size_t scratch_bytes; char *scratch; void *owned; } Call;

static int plan_call(const Function *function, int threads, Call *call) {
    *call = (Call){variant_of(function)};
    if (!call->variant) return UNSUPPORTED_CPU;
    if (threads < 0 || threads > MAX_THREADS)
        return fail(BAD_ARGUMENT, function, "threads must be from 0 to %d, not %d", MAX_THREADS, threads);
    call->threads = !function->parallel ? 1 : threads ? threads : omp_get_max_threads();
    const Kernel *literal = &call->variant->literal;
    size_t best = working_bytes(&call->variant->best, call->threads);
    size_t rerun = literal->run ? working_bytes(literal, call->threads) + literal->sizes[PACKED] : 0;
    call->scratch_bytes = ALIGNMENT + (best > rerun ? best : rerun);
    return OK;
}

size_t bundle_scratch_bytes(const Function *function, int threads) {
    Call call;
    return plan_call(function, threads, &call) ? 0 : call.scratch_bytes;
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

int bundle_pack(const Function *function, const void *weight, void *packed, void *scratch,
                size_t scratch_bytes, int threads) {
    const Operand *plain = &function->operands[function->weight];
    Span spans[3] = {{"weight", weight, plain->bytes, plain->item},
                     {"packed", packed, bundle_packed_bytes(function), 1}};
    Call call;
    int error = plan_call(function, threads, &call);
    if (error || (error = begin_call(function, spans, 3, 1, scratch, scratch_bytes, &call))) return error;
    int status = call.variant->best.pack(call.scratch, call.threads, (void *)weight, best_form(packed));
    if (call.variant->literal.run) memcpy(plain_form(call.variant, packed), weight, plain->bytes);
    *(PackedHeader *)aligned(packed) = (PackedHeader){call.variant, status};
    free(call.owned);
    return OK;
}

static void zero_fill_lanes(const Operand *operand, char *data) {
    size_t vector = operand->block * operand->item, unused = operand->fill * operand->item;
    for (size_t sample = 1; unused && sample <= operand->batch; sample++)
        for (size_t voxel = 0; voxel < operand->voxels; voxel++)
            memset(data + sample * (operand->bytes / operand->batch) - voxel * vector - unused, 0, unused);
}

static int run_kernels(const Function *function, void **operands, const Call *call) {
    const Variant *variant = call->variant;
    const void *packed = function->weight < 0 ? NULL : operands[function->weight];
    int status = 0;
    if (packed) {
        const PackedHeader *header = (const PackedHeader *)aligned(packed);
        if (header->variant != variant)
            return fail(BAD_ARGUMENT, function, "packed was not filled by this function's _pack, or was moved");
        status = header->status;
        operands[function->weight] = best_form(packed);
    }
    for (int i = function->inputs; i < function->operand_count; i++)
        zero_fill_lanes(&function->operands[i], operands[i]);
    if (!status && !variant->best.run(call->scratch, call->threads, operands)) return OK;
    if (function->reads_indices)
        return fail(BAD_ARGUMENT, function, "indices are out of range: pass those of the forward pass");
    if (packed) {
        operands[function->weight] = call->scratch + working_bytes(&variant->literal, call->threads);
        variant->literal.pack(call->scratch, call->threads, plain_form(variant, packed), operands[function->weight]);
    }
    variant->literal.run(call->scratch, call->threads, operands);
    return OK;
}

int bundle_run(const Function *function, void **operands, void *scratch, size_t scratch_bytes, int threads) {
    int count = function->operand_count;
    Span spans[count + 1];
    for (int i = 0; i < count; i++) {
        const Operand *operand = &function->operands[i];
        spans[i] = i == function->weight ? (Span){"packed", operands[i], bundle_packed_bytes(function), 1}
                                         : (Span){operand->name, operands[i], operand->bytes, operand->item};
    }
    Call call;
    int error = plan_call(function, threads, &call);
    if (error || (error = begin_call(function, spans, count + 1, function->inputs, scratch, scratch_bytes, &call)))
        return error;
    error = run_kernels(function, operands, &call);
    free(call.owned);
    return error;
}
