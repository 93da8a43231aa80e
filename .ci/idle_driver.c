// Stands in for NVIDIA's driver and cuBLASLt, as a card that runs nothing and reads back zeros.
// A program then goes through all of the host's work, and has its kernels compiled.
// It is an H200, unless the IDLE_ variables below say otherwise.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static long setting(const char *name, long otherwise) {
    const char *text = getenv(name);
    return text ? atol(text) : otherwise;
}

#define SUCCEEDS(name) int name() { return 0; }
#define GIVES(name, Type, value) int name(Type *out) { *out = (value); return 0; }
#define MAKES(name) GIVES(name, void *, malloc(1))

static const size_t PAGE = 2 << 20, MEMORY = (size_t)140 << 30;

GIVES(cuDriverGetVersion, int, setting("IDLE_VERSION", 12090))
GIVES(cuDeviceGetCount, int, 1)
GIVES(cuDeviceGet, int, 0)
GIVES(cuDeviceTotalMem_v2, size_t, MEMORY)
GIVES(cuMemGetAllocationGranularity, size_t, PAGE)

size_t cublasLtGetVersion() { return setting("IDLE_BLAS_VERSION", 120901); }

int cuInit() { return setting("IDLE_INIT_STATUS", 0); }

// NVRTC asks for this, to find the driver's cache.
int cuGetExportTable() { return 1; }

static int shared_memory(void) {
    switch (setting("IDLE_ARCH", 90)) {
    case 70: return 96 << 10;
    case 75: return 64 << 10;
    case 80: return 163 << 10;
    case 90: return 227 << 10;
    default: return 99 << 10;
    }
}

int cuDeviceGetAttribute(int *value, int attribute) {
    enum { MULTIPROCESSORS = 16, INTEGRATED = 18, MAJOR = 75, MINOR = 76, SHARED_MEMORY = 97 };
    switch (attribute) {
    case MULTIPROCESSORS: *value = 132; break;
    case INTEGRATED: *value = setting("IDLE_INTEGRATED", 0); break;
    case MAJOR: *value = setting("IDLE_ARCH", 90) / 10; break;
    case MINOR: *value = setting("IDLE_ARCH", 90) % 10; break;
    case SHARED_MEMORY: *value = shared_memory(); break;
    default: *value = 1;
    }
    return 0;
}

int cuFuncSetAttribute(void *function, int attribute, int bytes) { return bytes > shared_memory(); }

int cuMemGetInfo_v2(size_t *available, size_t *total) {
    *available = setting("IDLE_FREE_BYTES", MEMORY);
    *total = MEMORY;
    return 0;
}

int cuMemAlloc_v2(uint64_t *address, size_t bytes) {
    static _Atomic uint64_t next = (uint64_t)1 << 46;
    size_t pages = (bytes / PAGE + 1) * PAGE;
    *address = (next += pages) - pages;
    return 0;
}

int cuMemAddressReserve(uint64_t *address, size_t bytes) { return cuMemAlloc_v2(address, bytes); }

int cuMemHostAlloc(void **host, size_t bytes) {
    *host = calloc(bytes, 1);
    return 0;
}

int cuMemHostGetDevicePointer_v2(void **address, void *host) {
    *address = host;
    return 0;
}

int cuMemcpyDtoHAsync_v2(void *to, uint64_t from, size_t bytes) {
    memset(to, 0, bytes);
    return 0;
}

static _Atomic int is_capturing;

int cuStreamBeginCapture_v2() {
    is_capturing = 1;
    usleep(1000 * setting("IDLE_CAPTURE_MS", 0));
    return 0;
}

int cuStreamEndCapture(void *stream, void **graph) {
    is_capturing = 0;
    *graph = malloc(1);
    return 0;
}

// A real driver refuses the wait, and spoils the capture.
int cuStreamSynchronize() {
    if (is_capturing) abort();
    return 0;
}

int cublasLtMatmulDescSetAttribute(void *product, int attribute) {
    const int EPILOGUE = 7;
    if (attribute == EPILOGUE && setting("IDLE_TELLS", 0)) fputs("a product has a bias\n", stderr);
    return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *product, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *results, int *found) {
    *found = setting("IDLE_ALGORITHMS", 1);
    return 0;
}

MAKES(cuDevicePrimaryCtxRetain) MAKES(cuStreamCreate) MAKES(cuStreamCreateWithPriority)
MAKES(cuGraphInstantiateWithFlags) MAKES(cuEventCreate) MAKES(cuModuleLoadData)
MAKES(cuModuleGetFunction) MAKES(cublasLtCreate) MAKES(cublasLtMatmulDescCreate)
MAKES(cublasLtMatrixLayoutCreate) MAKES(cublasLtMatmulPreferenceCreate)

SUCCEEDS(cuGetErrorString) SUCCEEDS(cuDevicePrimaryCtxGetState)
SUCCEEDS(cuDevicePrimaryCtxReset_v2) SUCCEEDS(cuDevicePrimaryCtxRelease_v2)
SUCCEEDS(cuCtxPushCurrent_v2) SUCCEEDS(cuCtxPopCurrent_v2) SUCCEEDS(cuStreamWaitEvent)
SUCCEEDS(cuStreamDestroy_v2)
SUCCEEDS(cuStreamGetCaptureInfo_v2) SUCCEEDS(cuStreamUpdateCaptureDependencies)
SUCCEEDS(cuGraphLaunch) SUCCEEDS(cuGraphDestroy) SUCCEEDS(cuGraphExecDestroy)
SUCCEEDS(cuEventDestroy_v2) SUCCEEDS(cuEventRecord) SUCCEEDS(cuEventQuery)
SUCCEEDS(cuEventSynchronize) SUCCEEDS(cuEventElapsedTime) SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuLaunchKernelEx) SUCCEEDS(cuMemFree_v2)
SUCCEEDS(cuMemHostRegister_v2) SUCCEEDS(cuMemHostUnregister)
SUCCEEDS(cuMemFreeHost) SUCCEEDS(cuMemcpyHtoDAsync_v2) SUCCEEDS(cuMemcpyDtoDAsync_v2)
SUCCEEDS(cuMemsetD8Async) SUCCEEDS(cuMemAddressFree) SUCCEEDS(cuMemCreate) SUCCEEDS(cuMemRelease)
SUCCEEDS(cuMemMap) SUCCEEDS(cuMemUnmap) SUCCEEDS(cuMemSetAccess) SUCCEEDS(cublasLtDestroy)
SUCCEEDS(cublasLtMatmulDescDestroy)
SUCCEEDS(cublasLtMatrixLayoutDestroy) SUCCEEDS(cublasLtMatrixLayoutSetAttribute)
SUCCEEDS(cublasLtMatmulPreferenceDestroy) SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
SUCCEEDS(cublasLtMatmulAlgoCheck) SUCCEEDS(cublasLtMatmul)
