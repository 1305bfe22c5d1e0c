/* The Python interface, described in _kernel.pyi. Every size is checked against its buffer here. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernel.h"
#include <unistd.h>

int use_simd;

typedef struct {
    PyObject_HEAD
    Queue queue;
    pid_t pid; /* a forked child has no workers, and the lock may be held for ever */
} QueueObject;

typedef struct {
    PyObject_HEAD
    Job job;
    QueueObject *owner;
    Py_buffer bytes, out;
} JobObject;

static PyTypeObject JobType;

static bool refuse(const char *message) {
    PyErr_SetString(PyExc_ValueError, message);
    return false;
}

static bool parse_style(Style *style, int filter, const char *levels, Py_ssize_t size) {
    style->filter = filter;
    style->item_size = size == 0 ? 1 : size == sizeof style->table ? 2 : size == 6 * sizeof(float) ? 4 : 0;
    if (filter < 0 || filter >= FILTERS || !style->item_size) return refuse("unknown filter or levels");
    memcpy(style->table, levels, size);
    return true;
}

static bool check_output(const View *view, int width, int height, const Style *style,
                         const Py_buffer *out, int64_t place) {
    if (!view_fits(view, width, height)) return refuse("the view does not fit the image");
    int64_t room = out->len / style->item_size, needed = 3 * (int64_t)view->x.size * view->y.size;
    if (place < 0 || place > room - needed) return refuse("the pixels do not fit the output");
    return (uintptr_t)out->buf % style->item_size == 0 || refuse("the output is not aligned");
}

static bool check_tasks(const JobObject *self) {
    const Job *job = &self->job;
    for (size_t i = 0; i < job->count; i++) {
        const Task *task = &job->tasks[i];
        uint64_t length = self->bytes.len;
        if (task->start > length || task->size > length - task->start ||
            (uint64_t)task->image_offset + task->image_size > task->size)
            return refuse("a sample reaches past its buffer");
        if (task->codec != CODEC_JPEG && task->codec != CODEC_PNG) return refuse("unknown codec");
        if (!check_output(&task->view, task->width, task->height, &job->style, &self->out, job->places[i]))
            return false;
    }
    return true;
}

/* The job keeps copies, so that nothing can change them once they are checked. */
static bool copy_tasks(Job *job, const char *tasks, size_t size, const char *places, size_t places_size) {
    job->count = size / sizeof(Task);
    if (size % sizeof(Task) || places_size != job->count * sizeof(int64_t))
        return refuse("tasks and places do not match");
    char *copy = malloc(size + places_size + 1);
    if (!copy) return PyErr_NoMemory() != NULL;
    job->tasks = memcpy(copy, tasks, size);
    job->places = memcpy(copy + size, places, places_size);
    return true;
}

static PyObject *Queue_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    QueueObject *self = (QueueObject *)type->tp_alloc(type, 0);
    if (self) queue_init(&self->queue), self->pid = getpid();
    return (PyObject *)self;
}

static PyObject *Queue_submit(QueueObject *self, PyObject *args) {
    JobObject *job = (JobObject *)JobType.tp_alloc(&JobType, 0);
    if (!job) return NULL;
    const char *tasks, *places, *levels;
    Py_ssize_t tasks_size, places_size, levels_size;
    int filter;
    if (!PyArg_ParseTuple(args, "y*y#w*y#iy#", &job->bytes, &tasks, &tasks_size, &job->out, &places,
                          &places_size, &filter, &levels, &levels_size) ||
        !parse_style(&job->job.style, filter, levels, levels_size) ||
        !copy_tasks(&job->job, tasks, tasks_size, places, places_size) || !check_tasks(job)) {
        Py_DECREF(job);
        return NULL;
    }
    job->job.bytes = job->bytes.buf;
    job->job.out = job->out.buf;
    job->owner = (QueueObject *)Py_NewRef(self);
    queue_put(&self->queue, &job->job);
    return (PyObject *)job;
}

static PyObject *Queue_work(QueueObject *self, PyObject *unused) {
    Py_BEGIN_ALLOW_THREADS
    queue_work(&self->queue);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *Queue_close(QueueObject *self, PyObject *unused) {
    if (self->pid == getpid()) queue_close(&self->queue);
    Py_RETURN_NONE;
}

static PyObject *Queue_busy_seconds(QueueObject *self, PyObject *unused) {
    pthread_mutex_lock(&self->queue.lock);
    double seconds = self->queue.busy_seconds;
    pthread_mutex_unlock(&self->queue.lock);
    return PyFloat_FromDouble(seconds);
}

static void release_buffers(JobObject *self) {
    PyBuffer_Release(&self->bytes);
    PyBuffer_Release(&self->out);
}

static PyObject *Job_wait(JobObject *self, PyObject *argument) {
    double seconds = PyFloat_AsDouble(argument);
    if (PyErr_Occurred()) return NULL;
    bool finished = queue_wait(&self->owner->queue, &self->job, 0);
    if (!finished && seconds > 0) {
        Py_BEGIN_ALLOW_THREADS
        finished = queue_wait(&self->owner->queue, &self->job, MIN(seconds, 86400));
        Py_END_ALLOW_THREADS
    }
    if (finished) release_buffers(self);
    return PyBool_FromLong(finished);
}

static PyObject *Job_failure(JobObject *self, PyObject *unused) {
    if (!queue_wait(&self->owner->queue, &self->job, 0)) return refuse("the job has not finished"), NULL;
    if (!self->job.message[0]) Py_RETURN_NONE;
    return Py_BuildValue("ns", (Py_ssize_t)self->job.failed, self->job.message);
}

static void Job_dealloc(JobObject *self) {
    if (self->owner && self->owner->pid == getpid()) queue_cancel(&self->owner->queue, &self->job);
    release_buffers(self);
    free((void *)self->job.tasks);
    Py_XDECREF(self->owner);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *resize(PyObject *module, PyObject *args) {
    Py_buffer pixels, out;
    const char *packed_view, *levels, *error;
    Py_ssize_t view_size, levels_size;
    int width, height, filter;
    if (!PyArg_ParseTuple(args, "y*iiy#w*iy#", &pixels, &width, &height, &packed_view, &view_size,
                          &out, &filter, &levels, &levels_size))
        return NULL;
    View view = {0};
    Style style;
    if (view_size == sizeof view) memcpy(&view, packed_view, sizeof view);
    bool ok = parse_style(&style, filter, levels, levels_size) &&
              check_output(&view, width, height, &style, &out, 0) &&
              (pixels.len == 3 * (int64_t)width * height || refuse("the pixels are not height x width x 3"));
    if (ok) {
        Py_BEGIN_ALLOW_THREADS
        Worker worker = {0};
        error = resizer_start(&worker.resizer, &view, &style, out.buf);
        if (!error) error = resize_pixels(&worker, pixels.buf, width, height);
        worker_free(&worker);
        Py_END_ALLOW_THREADS
        ok = !error || refuse(error);
    }
    PyBuffer_Release(&pixels);
    PyBuffer_Release(&out);
    return ok ? Py_NewRef(Py_None) : NULL;
}

static PyObject *intact(PyObject *module, PyObject *args) {
    Py_buffer bytes;
    const char *tasks;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "y*y#", &bytes, &tasks, &size)) return NULL;
    size_t count = size / sizeof(Task), length = bytes.len;
    PyObject *result = PyBytes_FromStringAndSize(NULL, count);
    if (result) {
        char *matches = PyBytes_AS_STRING(result);
        Py_BEGIN_ALLOW_THREADS
        for (size_t i = 0; i < count; i++) {
            Task task;
            memcpy(&task, tasks + i * sizeof task, sizeof task);
            matches[i] = task.start <= length && task.size <= length - task.start &&
                         (uint64_t)task.image_offset + task.image_size <= task.size &&
                         checksum((uint8_t *)bytes.buf + task.start, task.size) == task.checksum;
        }
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&bytes);
    return result;
}

static PyObject *crc32(PyObject *module, PyObject *data) {
    Py_buffer bytes;
    if (PyObject_GetBuffer(data, &bytes, PyBUF_SIMPLE)) return NULL;
    uint32_t sum = checksum(bytes.buf, bytes.len);
    PyBuffer_Release(&bytes);
    return PyLong_FromUnsignedLong(sum);
}

static PyObject *set_simd(PyObject *module, PyObject *wanted) {
    long level = PyLong_AsLong(wanted);
    if (PyErr_Occurred()) return NULL;
    return PyLong_FromLong(use_simd = MIN(MAX(level, PORTABLE), best_simd()));
}

static PyTypeObject QueueType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "shardkit.imaging._kernel.Queue",
    .tp_basicsize = sizeof(QueueObject),
    .tp_new = Queue_new,
    .tp_methods = (PyMethodDef[]){{"submit", (PyCFunction)Queue_submit, METH_VARARGS},
                                  {"work", (PyCFunction)Queue_work, METH_NOARGS},
                                  {"close", (PyCFunction)Queue_close, METH_NOARGS},
                                  {"busy_seconds", (PyCFunction)Queue_busy_seconds, METH_NOARGS},
                                  {NULL}},
};

static PyTypeObject JobType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "shardkit.imaging._kernel.Job",
    .tp_basicsize = sizeof(JobObject),
    .tp_dealloc = (destructor)Job_dealloc,
    .tp_methods = (PyMethodDef[]){{"wait", (PyCFunction)Job_wait, METH_O},
                                  {"failure", (PyCFunction)Job_failure, METH_NOARGS},
                                  {NULL}},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "shardkit.imaging._kernel",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){{"resize", resize, METH_VARARGS},
                                 {"intact", intact, METH_VARARGS},
                                 {"crc32", crc32, METH_O},
                                 {"set_simd", set_simd, METH_O},
                                 {NULL}},
};

PyMODINIT_FUNC PyInit__kernel(void) {
    PyObject *module = PyModule_Create(&definition);
    if (!module || PyModule_AddType(module, &QueueType) || PyModule_AddType(module, &JobType)) {
        Py_XDECREF(module);
        return NULL;
    }
    use_simd = best_simd();
    return module;
}
