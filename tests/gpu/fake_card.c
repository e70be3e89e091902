// A Vulkan driver that passes another one, such as lavapipe, off as a graphics card, and loses its device on demand.
//
// REAL_DRIVER names the other driver's library. If LOSE_DEVICE names a file, one submission fails and deletes it. If it
// names a folder, all fail.
//
// When it is also preloaded, it has the system seem to have a GPU's device file.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { DEVICE_TYPE_DISCRETE_GPU = 2, ERROR_DEVICE_LOST = -4 };

// The start of VkPhysicalDeviceProperties, and of VkPhysicalDeviceProperties2.
struct Properties { uint32_t api_version, driver_version, vendor, device, type; };
struct Properties2 { uint32_t structure_type; void *next; struct Properties properties; };

static void (*real_properties)(void *, struct Properties *);
static void (*real_properties2)(void *, struct Properties2 *);
static void *(*real_device_function)(void *, const char *);
static int (*real_submit)(void *, uint32_t, const void *, uint64_t);

static void *real(const char *name) {
    return dlsym(dlopen(getenv("REAL_DRIVER"), RTLD_NOW), name);
}

static void properties(void *device, struct Properties *result) {
    real_properties(device, result);
    result->type = DEVICE_TYPE_DISCRETE_GPU;
}

static void properties2(void *device, struct Properties2 *result) {
    real_properties2(device, result);
    result->properties.type = DEVICE_TYPE_DISCRETE_GPU;
}

static int submit(void *queue, uint32_t count, const void *submissions, uint64_t fence) {
    if (unlink(getenv("LOSE_DEVICE")) == 0 || errno == EISDIR) return ERROR_DEVICE_LOST;
    return real_submit(queue, count, submissions, fence);
}

static void *device_function(void *device, const char *name) {
    void *function = real_device_function(device, name);
    if (strcmp(name, "vkQueueSubmit") != 0) return function;
    real_submit = function;
    return submit;
}

int vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t *version) {
    int (*negotiate)(uint32_t *) = real(__func__);
    return negotiate(version);
}

void *vk_icdGetPhysicalDeviceProcAddr(void *instance, const char *name) {
    void *(*look_up)(void *, const char *) = real(__func__);
    return look_up(instance, name);
}

void *vk_icdGetInstanceProcAddr(void *instance, const char *name) {
    void *(*look_up)(void *, const char *) = real(__func__);
    void *function = look_up(instance, name);
    if (!function) return NULL;
    if (strcmp(name, "vk_icdNegotiateLoaderICDInterfaceVersion") == 0) return vk_icdNegotiateLoaderICDInterfaceVersion;
    if (strcmp(name, "vkGetPhysicalDeviceProperties") == 0) {
        real_properties = function;
        return properties;
    }
    if (strcmp(name, "vkGetPhysicalDeviceProperties2") == 0 || strcmp(name, "vkGetPhysicalDeviceProperties2KHR") == 0) {
        real_properties2 = function;
        return properties2;
    }
    if (strcmp(name, "vkGetDeviceProcAddr") == 0) {
        real_device_function = function;
        return device_function;
    }
    return function;
}

int statx(int folder, const char *restrict path, int flags, unsigned mask, struct statx *restrict result) {
    int (*next)(int, const char *, int, unsigned, struct statx *) = dlsym(RTLD_NEXT, __func__);
    // Rust tests for this call by passing a null path, which the C library's header says cannot be.
    const char *volatile given = path;
    return next(folder, given && strcmp(given, "/dev/dri") == 0 ? "/" : given, flags, mask, result);
}
