// Two simulated CUDA devices for the CPU build of PyTorch.
//
// A tensor on them lives in ordinary memory, and PyTorch's CPU kernels compute its values. What is
// simulated is everything else in which a GPU differs: tensors of two devices cannot meet, backward
// passes run on another thread, memory runs out, and a copy to the host arrives late. What would
// slow down or end a real run is counted.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <mutex>

using namespace at;

constexpr int kDevices = 2;

// simulated.py declares the same two structures, and explains their fields.
struct Counts {
  std::atomic<int64_t> waits, bytes_to_host, asserts, collectives, sorting_scatters, generators_set;
};
struct DeviceMemory {
  int64_t in_use = 0, peak = 0, limit = 80'000'000'000;
};
extern "C" {
Counts counts;
DeviceMemory memory[kDevices];
void (*on_wait)();
}

namespace {

std::recursive_mutex mutex;
thread_local DeviceIndex current_device = 0;

bool contains_any(std::string_view text, std::initializer_list<std::string_view> parts) {
  return std::any_of(parts.begin(), parts.end(), [&](auto p) { return text.find(p) != text.npos; });
}

// ---- Memory ----

struct Block {
  void* data;
  int64_t bytes;
  DeviceIndex device;
};

struct HostBackedAllocator : c10::Allocator {
  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }
};

struct LimitedAllocator : HostBackedAllocator {
  DataPtr allocate(size_t size) override {
    std::lock_guard lock(mutex);
    auto& own = memory[current_device];
    int64_t bytes = size;
    TORCH_CHECK_WITH(OutOfMemoryError, own.in_use + bytes <= own.limit,
                     "CUDA out of memory. Tried to allocate ", bytes, " bytes.");
    own.peak = std::max(own.peak, own.in_use += bytes);
    auto* block = new Block{c10::alloc_cpu(size), bytes, current_device};
    return {block->data, block, &release, Device(kCUDA, current_device)};
  }

  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    c10::free_cpu(block->data);
    std::lock_guard lock(mutex);
    memory[block->device].in_use -= block->bytes;
  }
} device_allocator;

struct PinnedAllocator : HostBackedAllocator {
  DataPtr allocate(size_t size) override {
    void* data = c10::alloc_cpu(size);
    return {data, data, &release, Device(kCPU)};
  }

  static void release(void* data) { c10::free_cpu(data); }
} pinned_allocator;

bool is_pinned(const Tensor& tensor) {
  return tensor.storage().data_ptr().get_deleter() == &PinnedAllocator::release;
}

// The same memory as a tensor of the CPU, which does not own it.
Tensor on_host(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  DataPtr data(tensor.storage().mutable_data(), Device(kCPU));
  Storage storage(Storage::use_byte_size_t(), tensor.storage().nbytes(), std::move(data));
  auto alias = at::detail::make_tensor<TensorImpl>(
      std::move(storage), DispatchKeySet(DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(
      tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return alias;
}

Tensor empty_in_format(IntArrayRef sizes, std::optional<ScalarType> dtype, std::optional<Layout>,
                       std::optional<Device> device, std::optional<bool>,
                       std::optional<MemoryFormat> format) {
  OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &device_allocator, DispatchKeySet(DispatchKey::CUDA),
                                   dtype_or_default(dtype), format);
}

Tensor empty_with_strides(IntArrayRef sizes, IntArrayRef strides, std::optional<ScalarType> dtype,
                          std::optional<Layout>, std::optional<Device> device,
                          std::optional<bool>) {
  OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(
      sizes, strides, &device_allocator, DispatchKeySet(DispatchKey::CUDA), dtype_or_default(dtype));
}

const Tensor& resize(const Tensor& tensor, IntArrayRef sizes, std::optional<MemoryFormat> format) {
  DeviceGuard guard(tensor.device());
  return native::resize_(tensor, sizes, format);
}

// ---- Copies and waits ----

struct LateCopy {
  Tensor to, values;
};
auto& late_copies = *new std::vector<LateCopy>;  // It must outlive PyTorch at the exit.
std::atomic<intptr_t> times_caught_up = 0;

}  // namespace

// The device finishes what it was given. Nothing else makes a late copy arrive.
extern "C" void catch_up() {
  std::vector<LateCopy> copies;  // Freeing them may need Python's lock, so ours is released first.
  std::lock_guard lock(mutex);
  copies.swap(late_copies);
  for (auto& [to, values] : copies) std::memcpy(to.data_ptr(), values.data_ptr(), to.nbytes());
  times_caught_up++;
}

extern "C" void wait_for_device() {
  counts.waits++;
  on_wait();
  catch_up();
}

extern "C" int exchange_device(int index) {
  return std::exchange(current_device, index < 0 ? current_device : index);
}

namespace {

Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  if (!to.numel()) return to;
  if (to.is_cpu()) counts.bytes_to_host += to.nbytes();
  if (to.is_cpu() && non_blocking && is_pinned(to) && to.is_non_overlapping_and_dense()) {
    Tensor values = at::detail::empty_strided_cpu(to.sizes(), to.strides(), to.scalar_type());
    values.copy_(on_host(from));
    std::memset(to.data_ptr(), 0xFF, to.nbytes());  // Whoever reads too early finds NaN or -1.
    std::lock_guard lock(mutex);
    late_copies.push_back({to.tensor_data(), values});
    return to;
  }
  if (to.is_cpu() || (from.is_cpu() && !non_blocking)) wait_for_device();
  on_host(to).copy_(on_host(from));
  return to;
}

Scalar item(const Tensor& tensor) {
  wait_for_device();
  return on_host(tensor).item();
}

// Each device has one stream. An event is done once the device has caught up after it.
struct Streams : c10::impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return {kCUDA, current_device}; }
  void setDevice(Device device) const override { exchange_device(device.index()); }
  void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }
  Device exchangeDevice(Device device) const override {
    return {kCUDA, DeviceIndex(exchange_device(device.index()))};
  }
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void** event, const Stream&, const DeviceIndex, const c10::EventFlag) const override {
    *event = reinterpret_cast<void*>(times_caught_up + 1);
  }
  bool queryEvent(void* event) const override {
    return reinterpret_cast<intptr_t>(event) <= times_caught_up;
  }
  void block(void*, const Stream&) const override {}
  void synchronizeEvent(void* event) const override {
    if (!queryEvent(event)) wait_for_device();
  }
  void synchronizeStream(const Stream&) const override { wait_for_device(); }
  void synchronizeDevice(const DeviceIndex) const override { wait_for_device(); }
};

// ---- Random numbers ----

// What `torch.Generator("cuda")` makes. Without one, an operator draws on the CPU's default
// generator, so a program gets the same numbers on either device.
struct DeviceGenerator : c10::GeneratorImpl {
  Generator host = at::detail::createCPUGenerator();

  explicit DeviceGenerator(DeviceIndex index)
      : GeneratorImpl(Device(kCUDA, index), DispatchKeySet(DispatchKey::CUDA)) {}
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }
  void set_state(const TensorImpl& state) override { host.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<TensorImpl> get_state() const override {
    return host.unsafeGetGeneratorImpl()->get_state();
  }
  GeneratorImpl* clone_impl() const override {
    auto* twin = new DeviceGenerator(device().index());
    twin->host = host.clone();
    return twin;
  }
};

// ---- Operators ----

// One call of an operator: its arguments go to the CPU's kernel, and its results to the device.
class Call {
 public:
  Call(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : op_(op), name_(op.schema().name()), stack_(stack),
        first_(stack.size() - op.schema().arguments().size()) {}

  void run() {
    for (size_t at = first_; at < stack_.size(); at++) {
      auto* alias = op_.schema().arguments()[at - first_].alias_info();
      move_to_host(stack_[at], alias && alias->isWrite());
    }
    if (has_to_wait()) wait_for_device();
    if (globalContext().deterministicAlgorithms()) check_determinism();
    if (name_ == "aten::histc" && !stack_[first_].toTensor().is_floating_point()) {
      // Only CUDA's kernel takes integers.
      result_type_ = stack_[first_].toTensor().scalar_type();
      stack_[first_] = stack_[first_].toTensor().to(kDouble).add_(0.5);
    }
    run_kernel();
    for (auto& [own, host] : written_) {
      if (own.sizes() != host.sizes()) resize(own, host.sizes(), {});
      if (own.data_ptr() != host.data_ptr()) on_host(own).copy_(host);
    }
    for (size_t at = first_; at < stack_.size(); at++) {
      map_tensors(stack_[at], [&](const Tensor& result) { return to_device(result); });
    }
  }

 private:
  static void map_tensors(IValue& value, const std::function<Tensor(const Tensor&)>& function) {
    if (value.isTensor() && value.toTensor().defined()) {
      value = function(value.toTensor());
    } else if (value.isTensorList() || value.isOptionalTensorList()) {
      auto list = value.toList().copy();
      for (size_t at = 0; at < list.size(); at++) {
        IValue entry = list.get(at);
        map_tensors(entry, function);
        list.set(at, entry);
      }
      value = list;
    }
  }

  void move_to_host(IValue& value, bool is_written) {
    if (value.isDevice()) {
      device_ = value.toDevice();
      value = Device(kCPU);
    } else if (value.isGenerator()) {
      TORCH_CHECK(value.toGenerator().device().is_cuda(), "Expected a 'cuda' generator in ", name_);
      value = value.toGenerator().get<DeviceGenerator>()->host;
    }
    bool are_indices = value.isOptionalTensorList();
    map_tensors(value, [&](const Tensor& tensor) {
      // The host has to learn how many places a mask selects, and to upload its own indices.
      index_waits_ |= are_indices && (tensor.scalar_type() == kBool || tensor.is_cpu());
      if (tensor.is_cpu() && (are_indices || !tensor.dim())) return tensor;
      TORCH_CHECK(tensor.is_cuda() && device_.value_or(tensor.device()) == tensor.device(),
                  "Expected all tensors to be on the same device, but ", name_, " also got one on ",
                  tensor.device());
      device_ = tensor.device();
      if (!is_written) return on_host(tensor);
      // The kernel has to be able to enlarge an empty `out=`.
      Tensor host = tensor.numel() ? on_host(tensor)
                                   : Tensor(at::detail::empty_cpu(tensor.sizes(), tensor.scalar_type()));
      return written_.emplace_back(tensor, host).second;
    });
  }

  bool has_to_wait() const {
    if (contains_any(name_, {"::index", "::_index_put"})) return index_waits_;
    return op_.hasTag(Tag::dynamic_output_shape) || op_.hasTag(Tag::data_dependent_output) ||
           contains_any(name_, {"linalg_eig", "linalg_svd"});
  }

  // These follow the documentation of `torch.use_deterministic_algorithms`, for PyTorch 2.6.
  void check_determinism() const {
    if (contains_any(name_, {"::histc", "::bincount", "::put", "::kthvalue", "::median"}) ||
        (name_ == "aten::cumsum" && stack_[first_].toTensor().is_floating_point())) {
      globalContext().alertNotDeterministic(name_);
    }
    counts.sorting_scatters +=
        contains_any(name_, {"::scatter", "::index_add", "::index_copy", "index_put"});
  }

  // A CPU's kernel raises where it meets a bad value. A GPU's asserts, which ends the process.
  void run_kernel() {
    try {
      op_.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack_);
    } catch (const std::exception& error) {
      std::string_view message = error.what();
      counts.asserts += contains_any(
          message.substr(0, message.find('\n')),
          {"out of bounds", "index out of range", "Invalid index", "idx >= 0", "valid range",
           "offsets[", "between 0 and 1", "probability tensor"});
      throw;
    }
  }

  Tensor to_device(const Tensor& result) const {
    for (auto& [own, host] : written_) {
      if (host.is_same(result)) return own;
    }
    Tensor dense = result.is_non_overlapping_and_dense() ? result : result.contiguous();
    auto dtype = result_type_.value_or(dense.scalar_type());
    Tensor own = empty_with_strides(dense.sizes(), dense.strides(), dtype, {}, device_, {});
    on_host(own).copy_(dense);
    return own;
  }

  const c10::OperatorHandle& op_;
  const std::string& name_;
  torch::jit::Stack& stack_;
  size_t first_;  // Where the arguments begin on the stack, and afterwards the results.
  std::optional<Device> device_;
  std::optional<ScalarType> result_type_;
  std::vector<std::pair<Tensor, Tensor>> written_;  // Each with what the kernel got in its place.
  bool index_waits_ = false;
};

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) { Call(op, *stack).run(); }

std::unique_ptr<ObserverContext> count_collective(const RecordFunction& call) {
  counts.collectives += contains_any(call.name(), {"c10d::", "c10d_functional::all"});
  return nullptr;
}

const auto observer = addGlobalCallback(RecordFunctionCallback(count_collective));

}  // namespace

// ---- Registration ----

REGISTER_ALLOCATOR(kCUDA, &device_allocator);
C10_REGISTER_GUARD_IMPL(CUDA, Streams);

namespace at {
struct CUDAHooks : CUDAHooksInterface {  // PyTorch looks it up by this name.
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return kDevices; }
  int getNumGPUs() const override { return kDevices; }
  DeviceIndex getCurrentDevice() const override { return ::current_device; }
  DeviceIndex current_device() const override { return ::current_device; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  Generator getNewGenerator(DeviceIndex index) const override {
    return make_generator<DeviceGenerator>(index);
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty_in_format);
  library.impl("empty_strided", empty_with_strides);
  library.impl("resize_", resize);
  library.impl("copy_", ::copy);
  library.impl("_local_scalar_dense", ::item);
  library.impl("record_stream", +[](Tensor&, Stream) {});

  // A view touches no values, so the CPU's code serves as it is.
  library.impl("as_strided", native::as_strided_tensorimpl);
  library.impl("view", native::view);
  library.impl("view_as_real", native::view_as_real);
  library.impl("view_as_complex", native::view_as_complex);
  library.impl("_reshape_alias", native::_reshape_alias);
  library.impl("unfold", native::unfold);
  library.impl("set_.source_Tensor", native::set_tensor_);
  library.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, Storage)>(native::set_));
  library.impl("set_.source_Storage_storage_offset", native::set_storage_cpu_);

  // These have a kernel for all devices, which would take precedence over the fallback. It would
  // round otherwise than the CPU's, take more memory than CUDA's, or look for CUDA's code.
  for (auto name : {"cat", "index.Tensor", "_softmax", "_log_softmax", "native_layer_norm",
                    "native_group_norm", "convolution", "convolution_backward", "mse_loss",
                    "smooth_l1_loss"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  }
}
