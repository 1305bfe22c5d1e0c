/* Threads share out the oldest job's samples without ever taking the GIL, which a busy training
 * loop would keep them waiting for, 5 ms at a time. */
#include "kernel.h"
#include <stdio.h>
#include <time.h>

enum { BYTES_PER_TURN = 32 << 10 }; /* tiny samples are taken several at a time */

static double now(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static void fail(Job *job, size_t index, const char *message) {
    if (job->message[0] && job->failed < index)
        return;
    job->failed = index;
    snprintf(job->message, sizeof job->message, "%s", message);
}

/* Give up the samples that no thread has taken. Call with the lock held. */
static void withdraw(Queue *queue, Job *job) {
    for (Job **link = &queue->jobs; *link; link = &(*link)->next) {
        if (*link == job) {
            *link = job->next;
            break;
        }
    }
    if (job->taken < job->count)
        fail(job, job->taken, "the reader was closed");
    job->count = job->taken;
    pthread_cond_broadcast(&queue->done);
}

void queue_init(Queue *queue) {
    *queue = (Queue){.lock = PTHREAD_MUTEX_INITIALIZER,
                     .work = PTHREAD_COND_INITIALIZER,
                     .done = PTHREAD_COND_INITIALIZER};
}

void queue_put(Queue *queue, Job *job) {
    pthread_mutex_lock(&queue->lock);
    Job **link = &queue->jobs;
    while (*link)
        link = &(*link)->next;
    *link = job;
    if (queue->closed || !job->count)
        withdraw(queue, job);
    pthread_cond_broadcast(&queue->work);
    pthread_mutex_unlock(&queue->lock);
}

void queue_work(Queue *queue, bool until_closed) {
    Worker worker = {0};
    pthread_mutex_lock(&queue->lock);
    while (!queue->closed && (until_closed || queue->jobs)) {
        Job *job = queue->jobs;
        if (!job) {
            pthread_cond_wait(&queue->work, &queue->lock);
            continue;
        }
        size_t first = job->taken;
        size_t index = first;
        for (size_t bytes = 0; job->taken < job->count && bytes < BYTES_PER_TURN;)
            bytes += job->tasks[job->taken++].size + BYTES_PER_TURN / 16;
        size_t end = job->taken;
        if (end == job->count)
            queue->jobs = job->next;
        pthread_mutex_unlock(&queue->lock);

        const char *error = NULL;
        double started = now(CLOCK_MONOTONIC);
        while (index < end && !(error = decode_sample(&worker, job, index)))
            index++;
        double seconds = now(CLOCK_MONOTONIC) - started;

        pthread_mutex_lock(&queue->lock);
        queue->busy_seconds += seconds;
        if (error)
            fail(job, index, error);
        job->finished += end - first;
        if (job->finished == job->count)
            pthread_cond_broadcast(&queue->done);
    }
    pthread_mutex_unlock(&queue->lock);
    worker_free(&worker);
}

bool queue_wait(Queue *queue, Job *job, double seconds) {
    double until = now(CLOCK_REALTIME) + seconds;
    struct timespec deadline = {(time_t)until, (long)((until - (time_t)until) * 1e9)};
    pthread_mutex_lock(&queue->lock);
    while (job->finished < job->count && seconds > 0)
        if (pthread_cond_timedwait(&queue->done, &queue->lock, &deadline))
            break;
    bool finished = job->finished == job->count;
    pthread_mutex_unlock(&queue->lock);
    return finished;
}

/* On return no thread touches the job or its buffers. */
void queue_cancel(Queue *queue, Job *job) {
    pthread_mutex_lock(&queue->lock);
    withdraw(queue, job);
    while (job->finished < job->count)
        pthread_cond_wait(&queue->done, &queue->lock);
    pthread_mutex_unlock(&queue->lock);
}

void queue_close(Queue *queue) {
    pthread_mutex_lock(&queue->lock);
    queue->closed = true;
    while (queue->jobs)
        withdraw(queue, queue->jobs);
    pthread_cond_broadcast(&queue->work);
    pthread_mutex_unlock(&queue->lock);
}
