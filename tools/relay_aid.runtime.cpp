// TVM 0.19's own CUDA runtime, unchanged, from the sources that its wheel holds.

// This header needs another that the wheel lacks, and only the name of its class is used.
#define TVM_RUNTIME_METADATA_H_
namespace tvm::runtime::metadata {
class Metadata;
}

#include <src/runtime/cuda/cuda_device_api.cc>
#include <src/runtime/cuda/cuda_module.cc>
