/* The Python interface, described in _kernel.pyi. Every size is checked against its buffer here. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "gpu.h"
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* What a later Python builds must run on 3.11, which takes "y#" only under these names of the
 * stable ABI, and counts references to None. Later headers forget both. */
PyAPI_FUNC(int) _PyArg_ParseTuple_SizeT(PyObject *, const char *, ...);
PyAPI_FUNC(PyObject *) _Py_BuildValue_SizeT(const char *, ...);
#define PyArg_ParseTuple _PyArg_ParseTuple_SizeT
#define Py_BuildValue _Py_BuildValue_SizeT
#undef Py_RETURN_NONE
#define Py_RETURN_NONE return Py_NewRef(Py_None)

int use_simd;

typedef struct {
    PyObject_HEAD
    Queue queue;
    pid_t pid; /* a forked child has no workers, and the lock may be held for ever */
} QueueObject;

/* A job, with copies of its tasks, programs and places, so that nothing can change them once they
 * are checked, and with the buffers that it reads and writes. */
typedef struct {
    Job job;
    Py_buffer bytes, *outs;
} HeldJob;

typedef struct {
    PyObject_HEAD
    HeldJob held;
    QueueObject *owner;
} JobObject;

static PyTypeObject *JobType;

static bool refuse(const char *message) {
    PyErr_SetString(PyExc_ValueError, message);
    return false;
}

static bool parse_style(Style *style, int filter, const char *levels, Py_ssize_t size) {
    style->filter = filter;
    style->grey = false;
    style->item_size = size == 0                     ? 1
                       : size == sizeof style->table ? 2
                       : size == 6 * sizeof(float)   ? 4
                                                     : 0;
    if (filter < 0 || filter >= FILTERS || !style->item_size)
        return refuse("unknown filter or levels");
    memcpy(style->table, levels, size);
    return true;
}

/* `levels` has each band's scale, then each band's bias, and perhaps each band's fill. */
static bool parse_planes(Output *output, int bands, int source, const char *levels, size_t size) {
    Planes *planes = &output->planes;
    size_t row = bands * sizeof(float);
    output->style.item_size = item_size_of(output->format);
    if (bands < 1 || bands > MAX_BANDS || !npy_type_of(source) || !output->style.item_size ||
        (size != 2 * row && size != 3 * row)) {
        return refuse("unknown bands, type or levels");
    }
    *planes = (Planes){bands, source, size == 3 * row};
    memcpy(planes->scale, levels, row);
    memcpy(planes->bias, levels + row, row);
    memcpy(planes->fill, levels + 2 * row, size - 2 * row);
    return true;
}

static bool parse_levels(Output *output, int channels, const char *levels, Py_ssize_t size) {
    if (!parse_style(&output->style, NEAREST, levels, size))
        return false;
    output->style.grey = channels == 1;
    return ((unsigned)output->format < FORMAT_COUNT &&
            item_size_of(output->format) == output->style.item_size &&
            channels == channels_of(&output->style)) ||
           refuse("the format and the levels do not match");
}

static bool check_view(const View *view, int width, int height, int channels, int64_t room,
                       int64_t place) {
    if (!view_fits(view, width, height))
        return refuse("the view does not fit the image");
    int64_t needed = channels * (int64_t)view->x.size * view->y.size;
    return (place >= 0 && place <= room - needed) || refuse("the pixels do not fit the output");
}

static bool check_aligned(const Py_buffer *buffer, size_t alignment) {
    return (uintptr_t)buffer->buf % alignment == 0 || refuse("a buffer is not aligned");
}

static bool hold_tasks(HeldJob *held, const char *tasks, size_t size) {
    Job *job = &held->job;
    if (size % sizeof(Task))
        return refuse("the tasks are cut short");
    if (!(job->tasks = malloc(size + 1)))
        return PyErr_NoMemory() != NULL;
    memcpy((void *)job->tasks, tasks, size);
    job->count = size / sizeof(Task);
    job->bytes = held->bytes.buf;
    uint64_t length = held->bytes.len;
    for (const Task *task = job->tasks; task < job->tasks + job->count; task++) {
        if (task->start > length || task->size > length - task->start ||
            (uint64_t)task->image_offset + task->image_size > task->size) {
            return refuse("a sample reaches past its buffer");
        }
    }
    return true;
}

/* Device memory is out of reach here, so only its size is given. */
static bool hold_values(Output *output, Py_buffer *buffer, PyObject *values, bool on_device,
                        int64_t *room) {
    int item_size = output->style.item_size;
    if (!on_device &&
        (PyObject_GetBuffer(values, buffer, PyBUF_WRITABLE) || !check_aligned(buffer, item_size))) {
        return false;
    }
    output->out = buffer->buf;
    *room = (on_device ? PyLong_AsLongLong(values) : buffer->len) / item_size;
    return !PyErr_Occurred();
}

static bool hold_output(const Job *job, Output *output, Py_buffer *buffer, PyObject *parts,
                        bool on_device) {
    PyObject *values;
    const char *places, *programs, *levels;
    Py_ssize_t places_size, programs_size, levels_size;
    unsigned short length;
    int64_t room;
    int channels = 3;
    int source = -1;
    if (!PyArg_ParseTuple(parts, "Oy#y#Hy#i|ii", &values, &places, &places_size, &programs,
                          &programs_size, &length, &levels, &levels_size, &output->format,
                          &channels, &source) ||
        !(source < 0 ? parse_levels(output, channels, levels, levels_size)
                     : parse_planes(output, channels, source, levels, levels_size)) ||
        !hold_values(output, buffer, values, on_device, &room)) {
        return false;
    }
    const Planes *planes = &output->planes;
    if (planes->bands != job->outputs->planes.bands ||
        planes->source != job->outputs->planes.source)
        return refuse("the outputs are not of the same pixels");
    if (planes->bands && on_device)
        return refuse("the GPU does not take native pixels");
    if ((size_t)places_size != job->count * sizeof(int64_t) ||
        (size_t)programs_size != job->count * (sizeof(Program) + length * sizeof(Operation))) {
        return refuse("tasks, places and programs do not match");
    }
    char *copy = malloc(places_size + programs_size + 1);
    if (!copy)
        return PyErr_NoMemory() != NULL;
    output->places = memcpy(copy, places, places_size);
    output->programs = memcpy(copy + places_size, programs, programs_size);
    output->length = length;
    for (size_t i = 0; i < job->count; i++) {
        const Program *program = program_at(output, i);
        if (!check_view(&program->view, job->tasks[i].width, job->tasks[i].height, channels, room,
                        output->places[i])) {
            return false;
        }
        if (!program_fits(program, length))
            return refuse("a filter or an operation is out of range");
    }
    return true;
}

static bool hold_outputs(HeldJob *held, PyObject *tuple, bool on_device) {
    size_t count = PyTuple_Size(tuple);
    if (!count || count > MAX_VIEWS)
        return refuse("too few or too many outputs");
    Output *outputs = calloc(count, sizeof(Output));
    held->job.outputs = outputs;
    if (!outputs || !(held->outs = calloc(count, sizeof(Py_buffer))))
        return PyErr_NoMemory() != NULL;
    held->job.output_count = count;
    for (size_t i = 0; i < count; i++) {
        if (!hold_output(&held->job, outputs + i, held->outs + i, PyTuple_GetItem(tuple, i),
                         on_device)) {
            return false;
        }
    }
    return true;
}

/* Once no thread works on it. It may be called again. */
static void release(HeldJob *held) {
    Job *job = &held->job;
    PyBuffer_Release(&held->bytes);
    for (size_t i = 0; i < job->output_count; i++) {
        PyBuffer_Release(held->outs + i);
        free((void *)job->outputs[i].places);
    }
    free(held->outs);
    free((void *)job->outputs);
    free((void *)job->tasks);
    held->outs = NULL;
    job->outputs = NULL;
    job->tasks = NULL;
    job->output_count = 0;
}

static bool check_codecs(const Job *job) {
    for (size_t i = 0; i < job->count; i++)
        if (job->tasks[i].codec != CODEC_JPEG && job->tasks[i].codec != CODEC_PNG &&
            job->tasks[i].codec != CODEC_NPY)
            return refuse("unknown codec");
    return true;
}

static PyObject *Queue_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    QueueObject *self = (QueueObject *)PyType_GenericAlloc(type, 0);
    if (self) {
        queue_init(&self->queue);
        self->pid = getpid();
    }
    return (PyObject *)self;
}

static PyObject *Queue_submit(QueueObject *self, PyObject *args) {
    JobObject *job = (JobObject *)PyType_GenericAlloc(JobType, 0);
    if (!job)
        return NULL;
    HeldJob *held = &job->held;
    const char *tasks;
    Py_ssize_t size;
    PyObject *outputs;
    if (!PyArg_ParseTuple(args, "y*y#O!", &held->bytes, &tasks, &size, &PyTuple_Type, &outputs) ||
        !hold_tasks(held, tasks, size) || !check_codecs(&held->job) ||
        !hold_outputs(held, outputs, false)) {
        Py_DECREF((PyObject *)job);
        return NULL;
    }
    job->owner = (QueueObject *)Py_NewRef((PyObject *)self);
    queue_put(&self->queue, &held->job);
    return (PyObject *)job;
}

static PyObject *Queue_work(QueueObject *self, PyObject *args) {
    int until_closed = true;
    if (!PyArg_ParseTuple(args, "|p", &until_closed))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    queue_work(&self->queue, until_closed);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *Queue_close(QueueObject *self, PyObject *unused) {
    if (self->pid == getpid())
        queue_close(&self->queue);
    Py_RETURN_NONE;
}

static PyObject *Queue_busy_seconds(QueueObject *self, PyObject *unused) {
    pthread_mutex_lock(&self->queue.lock);
    double seconds = self->queue.busy_seconds;
    pthread_mutex_unlock(&self->queue.lock);
    return PyFloat_FromDouble(seconds);
}

static PyObject *Job_wait(JobObject *self, PyObject *argument) {
    double seconds = PyFloat_AsDouble(argument);
    if (PyErr_Occurred())
        return NULL;
    bool finished = queue_wait(&self->owner->queue, &self->held.job, 0);
    if (!finished && seconds > 0) {
        Py_BEGIN_ALLOW_THREADS
        finished = queue_wait(&self->owner->queue, &self->held.job, MIN(seconds, 86400));
        Py_END_ALLOW_THREADS
    }
    if (finished)
        release(&self->held);
    return PyBool_FromLong(finished);
}

static PyObject *Job_failure(JobObject *self, PyObject *unused) {
    if (!queue_wait(&self->owner->queue, &self->held.job, 0))
        return PyErr_Format(PyExc_ValueError, "the job has not finished");
    if (!self->held.job.message[0])
        Py_RETURN_NONE;
    return Py_BuildValue("ns", (Py_ssize_t)self->held.job.failed, self->held.job.message);
}

static void Job_dealloc(JobObject *self) {
    if (self->owner && self->owner->pid == getpid())
        queue_cancel(&self->owner->queue, &self->held.job);
    release(&self->held);
    Py_XDECREF((PyObject *)self->owner);
    PyObject_Free(self);
    Py_DECREF((PyObject *)JobType);
}

static PyObject *resize(PyObject *module, PyObject *args) {
    Py_buffer pixels, out;
    const char *packed_view, *levels, *error;
    Py_ssize_t view_size, levels_size;
    int width, height, filter;
    if (!PyArg_ParseTuple(args, "y*iiy#w*iy#", &pixels, &width, &height, &packed_view, &view_size,
                          &out, &filter, &levels, &levels_size)) {
        return NULL;
    }
    View view = {0};
    Style style;
    if (view_size == sizeof view)
        memcpy(&view, packed_view, sizeof view);
    bool ok = parse_style(&style, filter, levels, levels_size) &&
              check_view(&view, width, height, 3, out.len / style.item_size, 0) &&
              check_aligned(&out, style.item_size) &&
              (pixels.len == 3 * (int64_t)width * height ||
               refuse("the pixels are not height x width x 3"));
    if (ok) {
        Py_BEGIN_ALLOW_THREADS
        Worker worker = {0};
        Source source = {pixels.buf, pixels.len, CODEC_PIXELS, width, height};
        error = render_view(&worker, &source, &view, &style, out.buf);
        worker_free(&worker);
        Py_END_ALLOW_THREADS
        ok = !error || refuse(error);
    }
    PyBuffer_Release(&pixels);
    PyBuffer_Release(&out);
    return ok ? Py_NewRef(Py_None) : NULL;
}

/* The GIL guards the worker, which is kept because fresh memory would cost a fault for each page.
 */
static PyObject *resize_jpeg(PyObject *module, PyObject *args) {
    static Worker worker = {.strict = true};
    Py_buffer file, out;
    Source source = {.codec = CODEC_JPEG};
    const char *packed_view;
    Py_ssize_t view_size;
    int filter;
    if (!PyArg_ParseTuple(args, "y*iiy#w*i", &file, &source.width, &source.height, &packed_view,
                          &view_size, &out, &filter)) {
        return NULL;
    }
    source.data = file.buf;
    source.size = file.len;
    View view = {0};
    Style style;
    if (view_size == sizeof view)
        memcpy(&view, packed_view, sizeof view);
    bool ok = parse_style(&style, filter, "", 0) &&
              check_view(&view, source.width, source.height, 3, out.len, 0);
    bool taken = ok && !render_view(&worker, &source, &view, &style, out.buf);
    PyBuffer_Release(&file);
    PyBuffer_Release(&out);
    return ok ? PyBool_FromLong(taken) : NULL;
}

/* The GIL guards the rewriter too. */
static PyObject *rewrite(PyObject *module, PyObject *args) {
    static Rewriter *rewriter;
    Py_buffer file;
    Source source = {.codec = CODEC_JPEG};
    unsigned short interval;
    if (!rewriter && !(rewriter = rewriter_new()))
        return PyErr_NoMemory();
    if (!PyArg_ParseTuple(args, "y*iiH", &file, &source.width, &source.height, &interval))
        return NULL;
    source.data = file.buf;
    source.size = file.len;
    const char *error = rewrite_jpeg(rewriter, &source, interval);
    PyBuffer_Release(&file);
    if (error)
        return strcmp(error, NO_MEMORY) ? Py_NewRef(Py_None) : PyErr_NoMemory();
    return PyBytes_FromStringAndSize((const char *)source.data, source.size);
}

static bool check_pixels(const Planes *planes, const Task *task, size_t size) {
    if (planes->bands) {
        return size == planes_size(planes, task->width, task->height) ||
               refuse("the pixels are not height x width x bands");
    }
    return size == 3 * (size_t)task->width * task->height ||
           refuse("the pixels are not height x width x 3");
}

static PyObject *run_on_pixels(PyObject *module, PyObject *args) {
    HeldJob held = {0};
    Task task = {0};
    PyObject *outputs;
    if (!PyArg_ParseTuple(args, "y*iiO!", &held.bytes, &task.width, &task.height, &PyTuple_Type,
                          &outputs)) {
        return NULL;
    }
    bool ok = hold_tasks(&held, (const char *)&task, sizeof task) &&
              hold_outputs(&held, outputs, false) &&
              check_pixels(&held.job.outputs->planes, &task, held.bytes.len);
    if (ok) {
        const char *error;
        Py_BEGIN_ALLOW_THREADS
        Worker worker = {0};
        Source source = {held.bytes.buf, held.bytes.len, CODEC_PIXELS, task.width, task.height};
        error = run_programs(&worker, held.job.outputs, held.job.output_count, 0, source);
        worker_free(&worker);
        Py_END_ALLOW_THREADS
        ok = !error || refuse(error);
    }
    release(&held);
    return ok ? Py_NewRef(Py_None) : NULL;
}

static PyObject *describe_round(const Staging *staging, const Launch *launches, size_t count) {
    PyObject *list = launches ? PyList_New(count) : PyErr_NoMemory();
    for (size_t i = 0; list && i < count; i++) {
        PyObject *item = Py_BuildValue("iiii", launches[i].kernel, launches[i].blocks,
                                       launches[i].rows, launches[i].step);
        if (item)
            PyList_SetItem(list, i, item);
        else
            Py_CLEAR(list);
    }
    return list ? Py_BuildValue("nnnN", staging->pictures, staging->uploaded, staging->statuses,
                                list)
                : NULL;
}

static PyObject *stage(PyObject *module, PyObject *args) {
    HeldJob held = {0};
    Py_buffer upload;
    const char *tasks;
    Py_ssize_t size, arena_size;
    PyObject *outputs;
    if (!PyArg_ParseTuple(args, "y*y#O!w*n", &held.bytes, &tasks, &size, &PyTuple_Type, &outputs,
                          &upload, &arena_size)) {
        return NULL;
    }
    Staging staging = {.upload = upload.buf, .upload_room = upload.len, .arena_size = arena_size};
    Py_ssize_t least = MIN_UPLOAD + PyTuple_Size(outputs) * UPLOAD_PER_VIEW;
    bool ok = check_aligned(&upload, 16) &&
              ((size && MIN(upload.len, arena_size) >= least) ||
               refuse("no tasks, or no room for them")) &&
              hold_tasks(&held, tasks, size) && hold_outputs(&held, outputs, true);
    PyObject *round = NULL;
    if (ok) {
        Launch *launches;
        size_t count;
        Py_BEGIN_ALLOW_THREADS
        stage_round(&staging, &held.job);
        launches = malloc(most_launches(&staging) * sizeof(Launch));
        count = launches ? list_launches(&staging, launches) : 0;
        Py_END_ALLOW_THREADS
        round = describe_round(&staging, launches, count);
        free(launches);
    }
    release(&held);
    PyBuffer_Release(&upload);
    return round;
}

static PyObject *emulate(PyObject *module, PyObject *args) {
    Py_buffer arena, out;
    Launch launch;
    unsigned seed;
    if (!PyArg_ParseTuple(args, "(iiii)w*w*I", &launch.kernel, &launch.blocks, &launch.rows,
                          &launch.step, &arena, &out, &seed)) {
        return NULL;
    }
    bool ok = (((unsigned)launch.kernel < KERNELS && launch.blocks > 0 && launch.rows > 0 &&
                launch.step >= 0) ||
               refuse("no such launch")) &&
              check_aligned(&arena, 16) && check_aligned(&out, 4);
    Effort effort = {0};
    if (ok) {
        Py_BEGIN_ALLOW_THREADS
        effort = emulate_launch(launch, arena.buf, out.buf, seed);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&arena);
    PyBuffer_Release(&out);
    return ok ? Py_BuildValue("LLL", (long long)effort.items, (long long)effort.symbols,
                              (long long)effort.slowest)
              : NULL;
}

static PyObject *crc32(PyObject *module, PyObject *data) {
    Py_buffer bytes;
    if (PyObject_GetBuffer(data, &bytes, PyBUF_SIMPLE))
        return NULL;
    uint32_t sum = checksum(bytes.buf, bytes.len);
    PyBuffer_Release(&bytes);
    return PyLong_FromUnsignedLong(sum);
}

static PyObject *set_simd(PyObject *module, PyObject *wanted) {
    long level = PyLong_AsLong(wanted);
    if (PyErr_Occurred())
        return NULL;
    return PyLong_FromLong(use_simd = MIN(MAX(level, PORTABLE), best_simd()));
}

static PyMethodDef queue_methods[] = {
    {"submit", (PyCFunction)Queue_submit, METH_VARARGS},
    {"work", (PyCFunction)Queue_work, METH_VARARGS},
    {"close", (PyCFunction)Queue_close, METH_NOARGS},
    {"busy_seconds", (PyCFunction)Queue_busy_seconds, METH_NOARGS},
    {NULL},
};

static PyType_Spec queue_spec = {
    .name = "shardkit.imaging._kernel.Queue",
    .basicsize = sizeof(QueueObject),
    .slots = (PyType_Slot[]){{Py_tp_new, Queue_new}, {Py_tp_methods, queue_methods}, {0}},
};

static PyMethodDef job_methods[] = {
    {"wait", (PyCFunction)Job_wait, METH_O},
    {"failure", (PyCFunction)Job_failure, METH_NOARGS},
    {NULL},
};

static PyType_Spec job_spec = {
    .name = "shardkit.imaging._kernel.Job",
    .basicsize = sizeof(JobObject),
    .flags = Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, Job_dealloc}, {Py_tp_methods, job_methods}, {0}},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "shardkit.imaging._kernel",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){{"resize", resize, METH_VARARGS},
                                 {"resize_jpeg", resize_jpeg, METH_VARARGS},
                                 {"rewrite_jpeg", rewrite, METH_VARARGS},
                                 {"run_programs", run_on_pixels, METH_VARARGS},
                                 {"stage", stage, METH_VARARGS},
                                 {"emulate", emulate, METH_VARARGS},
                                 {"crc32", crc32, METH_O},
                                 {"set_simd", set_simd, METH_O},
                                 {NULL}},
};

/* The reference is kept for as long as the process lives. */
static PyTypeObject *add_type(PyObject *module, PyType_Spec *spec) {
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(spec);
    return type && !PyModule_AddType(module, type) ? type : NULL;
}

#define PAIR(name, block) "(si)"
#define NAME_AND_BLOCK(name, block) , #name, block

PyMODINIT_FUNC PyInit__kernel(void) {
    PyObject *module = PyModule_Create(&definition);
    if (!module || !add_type(module, &queue_spec) || !(JobType = add_type(module, &job_spec)) ||
        PyModule_AddObject(module, "GPU_KERNELS",
                           Py_BuildValue("(" EACH_KERNEL(PAIR) ")" EACH_KERNEL(NAME_AND_BLOCK)))) {
        Py_XDECREF(module);
        return NULL;
    }
    use_simd = best_simd();
    return module;
}
