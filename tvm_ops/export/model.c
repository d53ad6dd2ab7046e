/* A model library's functions. After those of its ports, a model's program has the shape of each step's result.
   Its texts are two for each input, its quoted name and its description, and then each step's name and operation. */
#include <stdlib.h>

#include "interface.h"
#include "launch.h"

static const char *text(const Entry *entry, int item, int second) {
    return (const char *)entry->program + ITEMS(int64_t, entry->program, entry->program->texts)[2 * item + second];
}

static int say_shape(const Shape *shape) {
    for (int axis = 0; axis < shape->rank; axis++) say(0, axis ? ", %lld" : "(%lld", (long long)shape->sizes[axis]);
    return say(BAD_ARGUMENT, shape->rank == 1 ? ",)" : shape->rank ? ")" : "()");
}

static int refuse(const Entry *entry, const Shape *shapes, const Plan *plan, int status) {
    FAIL(entry, 0, "the model cannot take ");
    for (int i = 0; i < entry->input_count; i++) {
        say(0, "%sinput %s of shape ", i ? " and " : "", text(entry, i, 0));
        say_shape(&shapes[i]);
    }
    if (status == REFUSED) return say(BAD_ARGUMENT, ": %s", plan->message);
    int step = 0;
    while (plan->choices[step].kernel) step++;
    const char *node = text(entry, entry->input_count + step, 0);
    return say(BAD_ARGUMENT, ": the library holds no kernel for node %s at this size", node);
}

/* The program's arguments are the sizes of all axes of all inputs. */
static int read_shapes(const Entry *entry, const Shape *shapes, int64_t *arguments) {
    if (!shapes) return FAIL(entry, BAD_ARGUMENT, "shapes is NULL");
    for (int i = 0; i < entry->input_count; i++) {
        const Shape *given = &shapes[i], *own = &entry->ports[i].shape;
        if (given->rank != own->rank)
            return FAIL(entry, BAD_ARGUMENT, "input %s cannot have %d axes", text(entry, i, 1), given->rank);
        for (int axis = 0; axis < own->rank; axis++) {
            int64_t size = *arguments++ = given->sizes[axis];
            if (own->sizes[axis] < 0 ? size < 1 || size > MAX_EXTENT : size != own->sizes[axis]) {
                FAIL(entry, 0, "input %s cannot have shape ", text(entry, i, 1));
                return say_shape(given);
            }
        }
    }
    return OK;
}

/* Free `plan->numbers` afterwards, whatever it returns. After the plan's tables, that has room for `seconds`. */
static int plan_call(const Entry *entry, const Shape *shapes, int threads, Plan *plan, double **seconds) {
    int64_t arguments[entry->argument_count + 1];
    int error = begin_plan(entry, threads, plan);
    if (error || (error = read_shapes(entry, shapes, arguments))) return error;
    size_t bytes = tvm_ops_executor_plan_bytes(entry->program);
    char *tables = calloc(1, bytes + entry->program->steps.count * sizeof(double));
    if (!tables) return FAIL(entry, OUT_OF_MEMORY, "cannot allocate the call's plan");
    if (seconds) *seconds = (double *)(tables + bytes);
    error = tvm_ops_executor_plan(plan, arguments, tables);
    return error ? refuse(entry, shapes, plan, error) : OK;
}

int measure_model(const Entry *entry, const Shape *shapes, int threads, Shape *output_shapes, size_t *workspace_bytes) {
    Plan plan = {0};
    int error = plan_call(entry, shapes, threads, &plan, NULL);
    for (int i = entry->input_count; !error && output_shapes && i < entry->port_count; i++)
        *output_shapes++ = shape_of(&plan, i);
    if (!error && workspace_bytes) *workspace_bytes = plan.workspace_bytes;
    free(plan.numbers);
    return error;
}

static int check_memory(const Entry *entry, const Plan *plan, const Memory *memory, size_t workspace_bytes) {
    if (!memory->inputs || !memory->outputs)
        return FAIL(entry, BAD_ARGUMENT, "%s is NULL", memory->inputs ? "outputs" : "inputs");
    int inputs = entry->input_count;
    Span spans[entry->port_count], workspace = {"the workspace", memory->workspace, workspace_bytes, 1};
    for (int i = 0; i < entry->port_count; i++) {
        const Port *port = &entry->ports[i];
        const void *start = i < inputs ? memory->inputs[i] : memory->outputs[i - inputs];
        spans[i] = (Span){port->label, start, port->item_bytes, port->item_bytes};
        Shape shape = shape_of(plan, i);
        for (int axis = 0; axis < shape.rank; axis++) spans[i].bytes *= shape.sizes[axis];
    }
    return check_spans(entry, spans, entry->port_count, inputs, workspace, plan);
}

int run_model(const Entry *entry, const Shape *shapes, const void *const *inputs, void *const *outputs,
              void *workspace, size_t workspace_bytes, int threads, Timing *timings) {
    Plan plan = {0};
    Memory memory = {inputs, outputs, workspace, entry->kept};
    double *seconds = NULL;
    int steps = entry->program->steps.count, error = plan_call(entry, shapes, threads, &plan, timings ? &seconds : NULL);
    if (!error) error = check_memory(entry, &plan, &memory, workspace_bytes);
    if (!error && !workspace && !(memory.workspace = map_pages(plan.workspace_bytes)))
        error = FAIL(entry, OUT_OF_MEMORY, "cannot allocate a workspace of %lld bytes", (long long)plan.workspace_bytes);
    if (!error) error = tvm_ops_executor_run(&plan, &memory, 0, steps, seconds);
    for (int i = 0; !error && timings && i < steps; i++)
        timings[i] = (Timing){text(entry, entry->input_count + i, 0), text(entry, entry->input_count + i, 1),
                              plan.choices[i].kernel->algorithm, shape_of(&plan, entry->port_count + i), seconds[i]};
    if (memory.workspace != workspace) unmap_pages(memory.workspace, plan.workspace_bytes);
    free(plan.numbers);
    return error;
}
