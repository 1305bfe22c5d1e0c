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
    int keep;
    if (!PyArg_ParseTuple(args, "O!Sw*p", &PyTuple_Type, &paths, &table, &out, &keep))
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
        misses = read_all(&files, pieces, count, out.buf, keep, missing);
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
    return PyModule_Create(&definition);
}
