// The cuBLAS GEMM functions whose name does not include a precision. Each logs the data type of matrix A.
#include <library_types.h>

#include "fake_cuda.h"

#define GEMM_PARAMETERS void *handle, int transpose_a, int transpose_b, int m, int n, int k, void *alpha, void *a

static int log_gemm(const char* function, cudaDataType type) {
  const char* precision = type == CUDA_R_16F ? "fp16" : type == CUDA_R_16BF ? "bf16" : "fp32";
  log_call("blas %s %s", function, precision);
  return 0;
}

int cublasGemmEx(GEMM_PARAMETERS, cudaDataType type) {
  return log_gemm(__func__, type);
}

int cublasGemmBatchedEx(GEMM_PARAMETERS, cudaDataType type) {
  return log_gemm(__func__, type);
}

int cublasGemmStridedBatchedEx(GEMM_PARAMETERS, cudaDataType type) {
  return log_gemm(__func__, type);
}
