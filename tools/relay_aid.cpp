// What a TVM 0.19 built without CUDA lacks: an entry to its CUDA code generator, a stand-in "cuda"
// device in host memory, and a module whose kernels are Python functions. See relay_aid.py.
#include <tvm/runtime/device_api.h>
#include <tvm/runtime/module.h>
#include <tvm/runtime/registry.h>

#include <cstdlib>
#include <cstring>
#include <map>

using namespace tvm::runtime;
using tvm::Device;

// The wheel has no headers for these. Only their symbols' names and enough room matter.
namespace tvm {
class GlobalVar : public ObjectRef {};
namespace tir {
class PrimFunc : public ObjectRef {};
}
namespace codegen {
struct CodeGenC {
  void DeclareFunction(const GlobalVar&, const tir::PrimFunc&);
  void AddFunction(const GlobalVar&, const tir::PrimFunc&);
  alignas(16) char room[1 << 14];
};
struct CodeGenCUDA : CodeGenC {
  CodeGenCUDA();
  void Init(bool);
  std::string Finish();
};
}  // namespace codegen
}  // namespace tvm

namespace {

std::string Generate(Array<ObjectRef> names, Array<ObjectRef> functions) {
  tvm::codegen::CodeGenCUDA generator;
  generator.Init(false);
  for (auto step : {&tvm::codegen::CodeGenC::DeclareFunction, &tvm::codegen::CodeGenC::AddFunction}) {
    for (size_t i = 0; i < names.size(); ++i) {
      ObjectRef name = names[i], function = functions[i];
      (generator.*step)(static_cast<tvm::GlobalVar&>(name),
                        static_cast<tvm::tir::PrimFunc&>(function));
    }
  }
  return generator.Finish();
}

std::map<void*, size_t>& Allocations() {
  static auto* sizes = new std::map<void*, size_t>;
  return *sizes;
}

class HostAsCuda final : public DeviceAPI {
 public:
  void SetDevice(Device) override {}
  void StreamSync(Device, TVMStreamHandle) override {}
  void GetAttr(Device, DeviceAttrKind kind, TVMRetValue* value) override {
    if (kind == kExist) *value = 1;
    if (kind == kComputeVersion) *value = std::string("9.0");
  }
  void* AllocDataSpace(Device, size_t size, size_t, DLDataType) override {
    void* data = std::aligned_alloc(256, size / 256 * 256 + 512);
    // NaN wherever nothing is written. Huge arrays only lend their addresses, and stay untouched.
    if (size < (32 << 20)) std::memset(data, 0xFF, size);
    Allocations()[data] = size;
    return data;
  }
  void FreeDataSpace(Device, void* data) override {
    Allocations().erase(data);
    std::free(data);
  }

 protected:
  void CopyDataFromTo(const void* from, size_t from_offset, void* to, size_t to_offset, size_t size,
                      Device, Device, DLDataType, TVMStreamHandle) override {
    std::memcpy((char*)to + to_offset, (const char*)from + from_offset, size);
  }
};

class Kernels final : public ModuleNode {
 public:
  Kernels(String source, PackedFunc find, Optional<Module> real)
      : source_(source), find_(find), real_(real) {}
  const char* type_key() const override { return "cuda"; }
  int GetPropertyMask() const override {
    return ModulePropertyMask::kRunnable | ModulePropertyMask::kBinarySerializable;
  }
  // An exported library holds TVM's own CUDA module. Without one, it cannot be loaded.
  void SaveToBinary(dmlc::Stream* stream) override {
    if (real_) real_.value()->SaveToBinary(stream);
  }
  String GetSource(const String&) override { return source_; }
  PackedFunc GetFunction(const String& name, const ObjectPtr<Object>&) override {
    return find_(name);
  }

 private:
  String source_;
  PackedFunc find_;
  Optional<Module> real_;
};

}  // namespace

TVM_REGISTER_GLOBAL("relay_aid.generate").set_body_typed(Generate);
TVM_REGISTER_GLOBAL("relay_aid.module")
    .set_body_typed([](String source, PackedFunc find, Optional<Module> real) {
      return Module(make_object<Kernels>(source, find, real));
    });
TVM_REGISTER_GLOBAL("relay_aid.allocated_bytes").set_body_typed([](void* data) {
  return (int64_t)Allocations().at(data);
});
TVM_REGISTER_GLOBAL("relay_aid.host_as_cuda").set_body_typed([]() {
  static DeviceAPI* device = new HostAsCuda;
  return (void*)device;
});
