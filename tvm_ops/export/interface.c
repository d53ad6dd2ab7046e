/* What bundles and model libraries check alike, and their messages. */
#include "interface.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "launch.h"

enum { MAX_THREADS = 1024 };

static __thread char message[1024], cause[sizeof message]; /* the executor writes the second */

const char *error_text(void) { return message; }

int say(int code, const char *format, ...) {
    va_list values;
    va_start(values, format);
    size_t used = strlen(message);
    vsnprintf(message + used, sizeof message - used, format, values);
    va_end(values);
    return code;
}

void begin_message(const Entry *entry) { snprintf(message, sizeof message, "%s", entry->prefix); }

/* The best of the entry's that this CPU runs, or -1. */
static int choose_machine(const Entry *entry) {
    for (int i = 0; i < entry->machine_count; i++)
        if (cpu_runs(entry->machines[i])) return entry->machines[i];
    cpu_explain(cause, sizeof cause);
    return FAIL(entry, -1, "%s", cause);
}

const char *isa_of(const Entry *entry) {
    int machine = choose_machine(entry);
    return machine < 0 ? NULL : cpu_isa_of(machine);
}

int begin_plan(const Entry *entry, int threads, Plan *plan) {
    int machine = choose_machine(entry);
    if (machine < 0) return UNSUPPORTED_CPU;
    if (threads < 0 || threads > MAX_THREADS)
        return FAIL(entry, BAD_ARGUMENT, "threads must be from 0 to %d, not %d", MAX_THREADS, threads);
    *plan = (Plan){entry->program, entry->kernels, machine, threads ? threads : default_threads(),
                   .message = cause, .message_bytes = sizeof cause};
    return OK;
}

Shape shape_of(const Plan *plan, int number) {
    Shape shape = {0};
    shape.rank = tvm_ops_executor_shape(plan, number, shape.sizes);
    return shape;
}

int check_spans(const Entry *entry, const Span *spans, int count, int written, Span workspace, const Plan *plan) {
    size_t needed = plan->workspace_bytes;
    if (workspace.start && workspace.bytes < needed)
        return FAIL(entry, BAD_ARGUMENT, "%s has %zu bytes; expected %zu", workspace.label, workspace.bytes, needed);
    workspace.bytes = needed;
    for (int i = 0; i < count + !!workspace.start; i++) {
        const Span *each = i < count ? &spans[i] : &workspace;
        size_t start = (size_t)each->start;
        if (!start) return FAIL(entry, BAD_ARGUMENT, "%s is NULL", each->label);
        if (start & (each->item - 1))
            return FAIL(entry, BAD_ARGUMENT, "%s is not aligned to its %zu-byte elements", each->label, each->item);
        for (const Span *other = spans; i >= written && other < spans + i; other++)
            if (start < (size_t)other->start + other->bytes && (size_t)other->start < start + each->bytes)
                return FAIL(entry, BAD_ARGUMENT, "%s overlaps %s", each->label, other->label);
    }
    return OK;
}
