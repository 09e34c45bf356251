// Preloaded into every process of a job. Before each file operation under $SOAK_FOLDER it asks the soak, over the
// socket $SOAK_SOCKET, whether the operation should fail. The soak also uses that moment to send its signals.

#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

// Whether the operation fails, in which case errno is set.
static int fails(const char *operation, const char *path) {
    const char *folder = getenv("SOAK_FOLDER"), *name = getenv("SOAK_SOCKET");
    if (!folder || !name || !path || strncmp(path, folder, strlen(folder)) != 0) return 0;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", name);
    char question[PATH_MAX + 64];
    int length = snprintf(question, sizeof question, "%d %s %s", getpid(), operation, path + strlen(folder));

    int saved = errno, soak = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    unsigned char answer = 0;
    if (TEMP_FAILURE_RETRY(connect(soak, (struct sockaddr *)&address, sizeof address)) == 0) {
        TEMP_FAILURE_RETRY(send(soak, question, length, MSG_NOSIGNAL));
        TEMP_FAILURE_RETRY(recv(soak, &answer, 1, 0));
    }
    close(soak);
    errno = answer ? answer : saved;
    return answer != 0;
}

static int fails_on(const char *operation, int file) {
    char link[32], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    return file > STDERR_FILENO && readlink(link, path, sizeof path - 1) > 0 && fails(operation, path);
}

#define NEXT(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))
#define INTERCEPT(type, function, parameters, arguments, failure) \
    type function parameters { return (failure) ? -1 : NEXT(function) arguments; }

INTERCEPT(ssize_t, read, (int file, void *to, size_t size), (file, to, size), fails_on("read", file))
INTERCEPT(ssize_t, pread64, (int file, void *to, size_t size, off64_t at), (file, to, size, at), fails_on("read", file))
INTERCEPT(ssize_t, write, (int file, const void *from, size_t size), (file, from, size), fails_on("write", file))
INTERCEPT(int, ftruncate64, (int file, off64_t size), (file, size), fails_on("truncate", file))
INTERCEPT(int, fsync, (int file), (file), fails_on("sync", file))
INTERCEPT(int, fdatasync, (int file), (file), fails_on("sync", file))
INTERCEPT(int, mkdir, (const char *path, mode_t mode), (path, mode), fails("mkdir", path))
INTERCEPT(int, rename, (const char *from, const char *to), (from, to), fails("rename", from))
INTERCEPT(int, unlinkat, (int folder, const char *path, int flags), (folder, path, flags), fails_on("remove", folder))
INTERCEPT(int, statx, (int folder, const char *path, int flags, unsigned mask, struct statx *found),
          (folder, path, flags, mask, found), fails("stat", path))

DIR *opendir(const char *path) { return fails("list", path) ? NULL : NEXT(opendir)(path); }

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    mode_t mode = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    return fails(flags & O_CREAT ? "create" : "open", path) ? -1 : NEXT(open64)(path, flags, mode);
}
