// Fake CUDA driver API.
#include <stdio.h>

#include "fake_cuda.h"

enum { SUCCESS = 0, INVALID_VALUE = 1, NO_DEVICE = 100, INVALID_DEVICE = 101 };
enum { CU_DEVICE_ATTRIBUTE_COMPUTE_MODE = 20, CU_COMPUTEMODE_EXCLUSIVE_PROCESS = 3 };

int cuInit(unsigned flags) {
  return count_visible_gpus() ? SUCCESS : NO_DEVICE;
}

int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return ordinal < count_visible_gpus() ? SUCCESS : INVALID_DEVICE;
}

int cuDeviceGetName(char* name, int size, int device) {
  snprintf(name, size, "%s", get_gpu_name(get_gpu_index(device)));
  return SUCCESS;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_MODE && getenv("FAKE_CUDA_EXCLUSIVE")
               ? CU_COMPUTEMODE_EXCLUSIVE_PROCESS
               : 0;
  return SUCCESS;
}

// A CUDA build of torch calls this during model export.
int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *active = 0;
  return SUCCESS;
}

// The control workload calls the remaining functions. FAKE_CUDA_NO_CONTEXT makes context creation fail.
int cuDevicePrimaryCtxRetain(void** context, int device) {
  return getenv("FAKE_CUDA_NO_CONTEXT") ? INVALID_DEVICE : SUCCESS;
}

int cuCtxSetCurrent(void* context) { return SUCCESS; }
int cuCtxSynchronize() { return SUCCESS; }
int cuModuleLoadData(void** module, const char* image) { return SUCCESS; }
int cuModuleGetFunction(void** function, void* module, const char* name) { return SUCCESS; }
int cuMemAlloc_v2(unsigned long long* address, unsigned long size) { return SUCCESS; }

int cuLaunchKernel(void* function, unsigned blocks) {
  return blocks ? SUCCESS : INVALID_VALUE;
}
