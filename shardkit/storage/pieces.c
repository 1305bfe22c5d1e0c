/* Many small reads of local files in one call, without the GIL. _pieces.pyi describes it. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/uio.h>
#include <unistd.h>
#ifdef __linux__
#include <linux/aio_abi.h>
#include <pthread.h>
#include <sys/syscall.h>
#endif

#define LONGEST_REQUEST (128 << 10) /* Linux may cut a longer one short */

typedef struct {
    int64_t file, offset, size, place;
} Piece;

typedef struct {
    const char **paths;
    int64_t file; /* the one that is open, or -1 */
    int fd;
} Files;

static void close_file(Files *files) {
    if (files->fd >= 0)
        close(files->fd);
    files->file = files->fd = -1;
}

static bool open_file(Files *files, int64_t file) {
    if (files->file != file) {
        close_file(files);
        files->file = file;
        files->fd = open(files->paths[file], O_RDONLY | O_CLOEXEC);
#ifdef POSIX_FADV_RANDOM
        posix_fadvise(files->fd, 0, 0, POSIX_FADV_RANDOM); /* no read-ahead past a piece */
#endif
    }
    return files->fd >= 0;
}

static bool read_if_cached(int fd, const Piece *piece, char *out) {
#ifdef RWF_NOWAIT
    struct iovec room = {out + piece->place, piece->size};
    return preadv2(fd, &room, 1, piece->offset, RWF_NOWAIT) == piece->size;
#else
    return false;
#endif
}

static void request(int fd, const Piece *piece) {
#ifdef POSIX_FADV_WILLNEED
    int64_t end = piece->offset + piece->size;
    for (int64_t at = piece->offset & -4096; at < end; at += LONGEST_REQUEST) {
        int64_t size = end - at < LONGEST_REQUEST ? end - at : LONGEST_REQUEST;
        posix_fadvise(fd, at, size, POSIX_FADV_WILLNEED);
    }
#endif
}

static bool read_whole(int fd, const Piece *piece, char *out) {
    for (int64_t done = 0; done < piece->size;) {
        ssize_t got =
            pread(fd, out + piece->place + done, piece->size - done, piece->offset + done);
        if (got <= 0 && !(got < 0 && errno == EINTR))
            return false;
        done += got > 0 ? got : 0;
    }
    return true;
}

/* With the pages that it only touches, which the kernel would keep. */
static void evict(int fd, const Piece *piece) {
#ifdef POSIX_FADV_DONTNEED
    int64_t page = sysconf(_SC_PAGESIZE), start = piece->offset / page * page;
    int64_t end = (piece->offset + piece->size + page - 1) / page * page;
    posix_fadvise(fd, start, end - start, POSIX_FADV_DONTNEED);
#endif
}

/* Every piece that is not cached is queued at the disk before any is waited for. */
static int64_t read_all(Files *files, const Piece *pieces, size_t count, char *out, bool keep,
                        size_t *missing) {
    size_t misses = 0;
    for (size_t i = 0; i < count; i++) {
        if (!open_file(files, pieces[i].file))
            return -1;
        if (!keep || !read_if_cached(files->fd, pieces + i, out)) {
            request(files->fd, pieces + i);
            missing[misses++] = i;
        }
    }
    for (size_t i = 0; i < misses; i++) {
        const Piece *piece = pieces + missing[i];
        if (!open_file(files, piece->file) || !read_whole(files->fd, piece, out))
            return -1;
    }
    for (size_t i = 0; !keep && i < count && open_file(files, pieces[i].file); i++)
        evict(files->fd, pieces + i);
    return misses;
}

#ifdef __linux__
#define DEPTH 128
#define MOST_QUEUES 32

/* Ending one of the kernel's queues takes milliseconds, so they are kept, and used in turn. */
static aio_context_t idle_queues[MOST_QUEUES];
static int idle_count;
static pthread_mutex_t idle_lock = PTHREAD_MUTEX_INITIALIZER;

static void forget_queues(void) { /* a forked child has none of them */
    idle_count = 0;
    pthread_mutex_init(&idle_lock, NULL);
}

static aio_context_t take_queue(void) {
    pthread_mutex_lock(&idle_lock);
    aio_context_t queue = idle_count ? idle_queues[--idle_count] : 0;
    pthread_mutex_unlock(&idle_lock);
    return queue || syscall(SYS_io_setup, DEPTH, &queue) == 0 ? queue : 0;
}

static void give_back(aio_context_t queue) {
    pthread_mutex_lock(&idle_lock);
    bool kept = idle_count < MOST_QUEUES;
    if (kept)
        idle_queues[idle_count++] = queue;
    pthread_mutex_unlock(&idle_lock);
    if (!kept)
        syscall(SYS_io_destroy, queue);
}

/* Up to DEPTH pieces in one submission. It returns only once none is under way. */
static bool read_together(aio_context_t *queue, const char **paths, const Piece *pieces, long count,
                          char *out) {
    struct iocb reads[DEPTH], *list[DEPTH];
    int fds[DEPTH], opened = 0;
    for (long i = 0; i < count; i++) {
        if (!i || pieces[i].file != pieces[i - 1].file)
            fds[opened++] = open(paths[pieces[i].file], O_RDONLY | O_CLOEXEC | O_DIRECT);
        reads[i] = (struct iocb){.aio_data = pieces[i].size,
                                 .aio_lio_opcode = IOCB_CMD_PREAD,
                                 .aio_fildes = fds[opened - 1],
                                 .aio_buf = (uintptr_t)(out + pieces[i].place),
                                 .aio_nbytes = pieces[i].size,
                                 .aio_offset = pieces[i].offset};
        list[i] = reads + i;
    }
    long left = syscall(SYS_io_submit, *queue, count, list), whole = 0;
    while (opened--)
        if (fds[opened] >= 0)
            close(fds[opened]);
    while (left > 0) {
        struct io_event events[DEPTH];
        long done = syscall(SYS_io_getevents, *queue, left, left, events, NULL);
        if (done < 0 && errno != EINTR) {
            syscall(SYS_io_destroy, *queue); /* which waits for them */
            *queue = 0;
            return false;
        }
        for (long i = 0; i < done; i++, left--)
            whole += events[i].res == (int64_t)events[i].data;
    }
    return whole == count;
}

/* Straight from the disk, at a third of the processor time that the page cache would take. False
 * if the system, the file or the alignment forbids it. */
static bool read_around_cache(const char **paths, const Piece *pieces, size_t count, char *out) {
    aio_context_t queue = take_queue();
    bool ok = queue != 0;
    for (size_t at = 0; ok && at < count; at += DEPTH)
        ok =
            read_together(&queue, paths, pieces + at, count - at < DEPTH ? count - at : DEPTH, out);
    if (queue)
        give_back(queue);
    return ok;
}
#else
#define read_around_cache(paths, pieces, count, out) false
#endif

static bool fit(const Piece *pieces, size_t count, int64_t files, int64_t room) {
    for (const Piece *piece = pieces; piece < pieces + count; piece++) {
        if (piece->file < 0 || piece->file >= files || piece->offset < 0 ||
            piece->offset > INT64_MAX / 2 || piece->size <= 0 || piece->place < 0 ||
            piece->place > room - piece->size) {
            PyErr_SetString(PyExc_ValueError, "a piece lies outside its files or its buffer");
            return false;
        }
    }
    return true;
}

static PyObject *read_pieces(PyObject *module, PyObject *args) {
    PyObject *paths, *table;
    Py_buffer out;
    int keep, direct;
    if (!PyArg_ParseTuple(args, "O!Sw*pp", &PyTuple_Type, &paths, &table, &out, &keep, &direct))
        return NULL;
    size_t count = PyBytes_Size(table) / sizeof(Piece), file_count = PyTuple_Size(paths);
    const Piece *pieces = (const Piece *)PyBytes_AsString(table);
    Files files = {malloc((file_count + 1) * sizeof(char *)), -1, -1};
    size_t *missing = malloc((count + 1) * sizeof(size_t));
    bool ok = files.paths && missing ? fit(pieces, count, file_count, out.len) : !!PyErr_NoMemory();
    for (size_t i = 0; ok && i < file_count; i++)
        ok = (files.paths[i] = PyBytes_AsString(PyTuple_GetItem(paths, i))) != NULL;
    int64_t misses = 0;
    if (ok) {
        Py_BEGIN_ALLOW_THREADS
        misses = direct && read_around_cache(files.paths, pieces, count, out.buf)
                     ? (int64_t)count
                     : read_all(&files, pieces, count, out.buf, keep, missing);
        close_file(&files);
        Py_END_ALLOW_THREADS
    }
    free(missing);
    free(files.paths);
    PyBuffer_Release(&out);
    return ok ? PyLong_FromLongLong(misses) : NULL;
}

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "shardkit.storage._pieces",
    .m_methods = (PyMethodDef[]){{"read", read_pieces, METH_VARARGS}, {NULL}},
};

PyMODINIT_FUNC PyInit__pieces(void) {
#ifdef __linux__
    pthread_atfork(NULL, NULL, forget_queues);
#endif
    return PyModule_Create(&definition);
}
