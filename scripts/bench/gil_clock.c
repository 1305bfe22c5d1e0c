/* Preloaded into CPython, this adds up the processor time that threads spend holding the GIL.
 * CPython signals one condition variable as it takes the GIL, and another as it drops it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <time.h>

void *PyEval_SaveThread(void) __attribute__((weak));
void PyEval_RestoreThread(void *) __attribute__((weak));

static pthread_cond_t *taken, *dropped;
static double total; /* the GIL guards it */
static __thread pthread_cond_t *last;
static __thread double since;

static double thread_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

int pthread_cond_signal(pthread_cond_t *condition) {
    static int (*real)(pthread_cond_t *);
    if (!real)
        real = dlvsym(RTLD_NEXT, "pthread_cond_signal", "GLIBC_2.3.2");
    if (!real)
        real = dlsym(RTLD_NEXT, "pthread_cond_signal");
    if (condition == dropped && since)
        total += thread_seconds() - since;
    int status = real(last = condition);
    if (condition == taken)
        since = thread_seconds();
    return status;
}

/* The total so far. Call it with the GIL, which it lets go of once to learn the two variables. */
double gil_seconds(void) {
    void *state = PyEval_SaveThread();
    dropped = last;
    PyEval_RestoreThread(state);
    taken = last;
    return total;
}
