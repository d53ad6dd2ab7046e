/* Lets Ctrl-C stop a kernel that Python has called. No Python code may run here, in the middle of a kernel,
   so a program with a SIGINT handler of its own gets the signal when the kernel has ended. */
#include <signal.h>

#include "launch.h"

enum { LOOK_EVERY_MS = 100 }; /* a look takes the GIL, which another thread may hold for 5 ms */

/* In the order of launcher.py's list. */
typedef struct {
    int (*take_gil)(void);
    void (*release_gil)(int);
    void *(*call)(void *function, const char *format, ...);
    void (*release)(void *object);
    int (*take_interrupt)(void);
    void *getsignal, *default_int_handler;
} Python;

static Python python;
static __thread int64_t last_look;

void tvm_ops_heed_python(const Python *functions) { python = *functions; }

int is_interrupted(void) {
    if (!python.take_gil) return 0;
    int64_t milliseconds = coarse_milliseconds();
    if (milliseconds - last_look < LOOK_EVERY_MS) return 0;
    last_look = milliseconds;
    if (!is_main_thread()) return 0; /* no other gets KeyboardInterrupt */

    int state = python.take_gil();
    void *handler = python.call(python.getsignal, "i", SIGINT);
    int interrupted = handler == python.default_int_handler && python.take_interrupt();
    python.release(handler);
    python.release_gil(state);
    return interrupted;
}
