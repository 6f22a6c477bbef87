// Shared by the fake libraries: the call log and the host's two GPUs.
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif
void log_call(const char* format, ...);
size_t get_allocated_bytes(void);
#ifdef __cplusplus
}
#endif

enum { GPU_COUNT = 2 };

static inline const char* get_gpu_name(int gpu_index) {
  return gpu_index == 0 ? "Fake H100" : "Fake H200";
}

// CUDA_VISIBLE_DEVICES is parsed as comma-separated single digits.
static inline int count_visible_gpus(void) {
  const char* visible_devices = getenv("CUDA_VISIBLE_DEVICES");
  if (!visible_devices) {
    return GPU_COUNT;
  }
  return visible_devices[0] == '-' ? 0 : (strlen(visible_devices) + 1) / 2;
}

// Maps a CUDA device ordinal to the physical GPU index.
static inline int get_gpu_index(int device) {
  const char* visible_devices = getenv("CUDA_VISIBLE_DEVICES");
  return visible_devices ? visible_devices[2 * device] - '0' : device;
}
