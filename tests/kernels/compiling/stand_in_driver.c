/* As much of NVIDIA's driver as Triton needs to load and launch a kernel. It keeps the last launch's parameters. */
#include <stdint.h>
#include <string.h>

int parameter_count, parameter_sizes[256], launches;
uint64_t parameters[256];

int cuLaunchKernelEx(void *config, void *function, void **given, void **extra) {
    for (int i = 0; i < parameter_count; i++) {
        parameters[i] = 0;
        memcpy(&parameters[i], given[i], parameter_sizes[i]);
    }
    launches++;
    return 0;
}

int cuPointerGetAttribute(uint64_t *result, int attribute, uint64_t pointer) { return *result = pointer, 0; }
int cuCtxGetCurrent(void **context) { return *context = &launches, 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { return *value = 99 << 10, 0; }
int cuFuncGetAttribute(int *value, int attribute, void *function) { return *value = attribute == 0 ? 1024 : 0, 0; }
