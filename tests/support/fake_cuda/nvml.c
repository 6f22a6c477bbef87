// The subset of NVML that the project calls. A device handle is the GPU index plus one. GPU 1 is thermally throttled.
#include <stdio.h>
#include <unistd.h>

#include "fake_cuda.h"

enum { SUCCESS = 0, INSUFFICIENT_SIZE = 7, THERMAL_SLOWDOWN = 0x20, EXTERNAL_PID = 1 };

struct process {
  unsigned pid;
  unsigned long long memory;
  unsigned gpu_instance, compute_instance;
};

struct sample {
  unsigned pid;
  unsigned long long time;
  unsigned compute, memory, encoder, decoder;
};

struct memory {
  unsigned long long total, free, used;
};

int nvmlInitWithFlags(unsigned flags) {
  return SUCCESS;
}

int nvmlSystemGetDriverVersion(char* version, unsigned size) {
  snprintf(version, size, "580.0");
  return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = GPU_COUNT;
  return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned gpu_index, long* handle) {
  *handle = gpu_index + 1;
  return SUCCESS;
}

int nvmlDeviceGetName(long handle, char* name, unsigned size) {
  snprintf(name, size, "%s", get_gpu_name(handle - 1));
  return SUCCESS;
}

int nvmlDeviceGetTemperature(long handle, int sensor, unsigned* celsius) {
  *celsius = handle == 1 ? 40 : 90;
  return SUCCESS;
}

int nvmlDeviceGetCurrentClocksEventReasons(long handle, unsigned long long* reasons) {
  *reasons = handle == 1 ? 0 : THERMAL_SLOWDOWN;
  return SUCCESS;
}

// All allocations of this process are attributed to GPU 0.
int nvmlDeviceGetMemoryInfo(long handle, struct memory* memory) {
  memory->total = 80ull << 30;
  memory->used = handle == 1 ? get_allocated_bytes() : 0;
  memory->free = memory->total - memory->used;
  return SUCCESS;
}

// FAKE_CUDA_EXTERNAL_LOAD=GPU_INDEX,PERCENT simulates an external process. Returns -1 if the GPU has none.
static int get_external_utilization(long handle) {
  int gpu_index, percent;
  const char* load = getenv("FAKE_CUDA_EXTERNAL_LOAD");
  return load && sscanf(load, "%d,%d", &gpu_index, &percent) == 2 && gpu_index == handle - 1 ? percent : -1;
}

int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned* count, struct process* processes) {
  struct process running[2];
  *count = 0;
  if (handle == 1 && get_allocated_bytes() > 0) {
    running[(*count)++] = (struct process){getpid(), get_allocated_bytes(), 0, 0};
  }
  if (get_external_utilization(handle) >= 0) {
    running[(*count)++] = (struct process){EXTERNAL_PID, 1 << 30, 0, 0};
  }
  if (*count && !processes) {
    return INSUFFICIENT_SIZE;
  }
  memcpy(processes, running, *count * sizeof *running);
  return SUCCESS;
}

int nvmlDeviceGetProcessUtilization(long handle, struct sample* samples, unsigned* count,
                                    unsigned long long start_time) {
  *count = 2;
  if (!samples) {
    return INSUFFICIENT_SIZE;
  }
  samples[0] = (struct sample){getpid(), start_time, 100};
  samples[1] = (struct sample){EXTERNAL_PID, start_time, get_external_utilization(handle)};
  return SUCCESS;
}
