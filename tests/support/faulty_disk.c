/* Preloaded into a broker by faulty_disk.py, to delay or fail the calls on one directory.
 *
 * The test and the broker share a `struct faults` through a mapped file, so a change takes effect
 * at once. A descriptor's path is looked up in /proc, which needs no descriptor of its own.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

/* The same fields, in the same order, as _Faults in faulty_disk.py. */
struct faults {
    _Atomic int64_t sync_ms, read_ms, write_ms, hang;
    _Atomic int64_t failing_reads, read_errno, bad_offset, open_errno;
    _Atomic int64_t failed_reads, failed_opens, hung_calls, reads_now, most_reads_at_once;
    char only[64];
};

static struct faults *faults;
static const char *directory;

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

__attribute__((constructor)) static void map_faults(void) {
    directory = getenv("FAULTY_DISK_DIRECTORY");
    int descriptor = REAL(open64)(getenv("FAULTY_DISK_FAULTS"), O_RDWR);
    void *shared = mmap(NULL, sizeof *faults, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (shared == MAP_FAILED) {
        perror("faulty_disk");
        _exit(70);
    }
    close(descriptor);
    faults = shared;
}

static int covers_path(const char *path) {
    if (!faults || strncmp(path, directory, strlen(directory)))
        return 0;
    const char *rest = path + strlen(directory);
    if (*rest == '\0')
        return faults->only[0] == '\0';
    return *rest == '/' && !strncmp(rest + 1, faults->only, strlen(faults->only));
}

static int covers(int descriptor) {
    char link[32], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return readlink(link, path, sizeof path - 1) > 0 && covers_path(path);
}

static void stall(int64_t delay_ms) {
    if (delay_ms)
        usleep(delay_ms * 1000);
    if (!faults->hang)
        return;
    faults->hung_calls++;
    while (faults->hang)
        usleep(2000);
    faults->hung_calls--;
}

static int read_fails(off64_t offset, size_t size) {
    int64_t bad = faults->bad_offset, left = faults->failing_reads;
    if (!left || (bad >= 0 && (bad < offset || bad >= offset + (off64_t)size)))
        return 0;
    if (left > 0 && !atomic_compare_exchange_strong(&faults->failing_reads, &left, left - 1))
        return read_fails(offset, size); /* another thread has taken that one */
    faults->failed_reads++;
    errno = faults->read_errno;
    return 1;
}

int fsync(int descriptor) {
    if (covers(descriptor))
        stall(faults->sync_ms);
    return REAL(fsync)(descriptor);
}

int fdatasync(int descriptor) {
    if (covers(descriptor))
        stall(faults->sync_ms);
    return REAL(fdatasync)(descriptor);
}

ssize_t pread64(int descriptor, void *buffer, size_t size, off64_t offset) {
    if (covers(descriptor)) {
        int64_t reads = ++faults->reads_now;
        if (reads > faults->most_reads_at_once)
            faults->most_reads_at_once = reads;
        stall(faults->read_ms);
        faults->reads_now--;
        if (read_fails(offset, size))
            return -1;
    }
    return REAL(pread64)(descriptor, buffer, size, offset);
}

/* On a disk with any fault, nothing is in the cache. */
ssize_t preadv64v2(int descriptor, const struct iovec *parts, int count, off64_t offset,
                   int flags) {
    int is_faulty = faults->read_ms || faults->hang || faults->failing_reads;
    if (flags & RWF_NOWAIT && is_faulty && covers(descriptor)) {
        errno = EAGAIN;
        return -1;
    }
    return REAL(preadv64v2)(descriptor, parts, count, offset, flags);
}

ssize_t pwritev64(int descriptor, const struct iovec *parts, int count, off64_t offset) {
    if (covers(descriptor))
        stall(faults->write_ms);
    return REAL(pwritev64)(descriptor, parts, count, offset);
}

/* Python's os.pwritev calls this one where the C library has it. */
ssize_t pwritev64v2(int descriptor, const struct iovec *parts, int count, off64_t offset,
                    int flags) {
    if (covers(descriptor))
        stall(faults->write_ms);
    return REAL(pwritev64v2)(descriptor, parts, count, offset, flags);
}

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    mode_t mode = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    int error = covers_path(path) ? faults->open_errno : 0;
    if (!error)
        return REAL(open64)(path, flags, mode);
    faults->failed_opens++;
    errno = error;
    return -1;
}
