// Two simulated "cuda" devices for a CPU-only build of torch. Kernels run on the CPU.
// Modelled: mixed-device errors, pinned memory with events, copies that finish as late as CUDA
// allows, the side on which a copy casts, the copies that graph capture refuses, and the order of
// uploads between streams.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <map>
#include <mutex>
using namespace at;

namespace {
thread_local DeviceIndex current = 0;  // the device
thread_local int streams[2] = {0, 0};  // each device's current stream. 0 is the default one.
thread_local int in_kernel = 0;        // the fallback's own copies are not transfers
std::atomic<long> device_bytes{0}, pinned_bytes{0}, waits{0}, transfers{0}, unrecorded{0};
std::atomic<long> transferred_bytes{0}, peak_bytes{0}, unsafe_frees{0}, last_copy{0};
std::atomic<bool> capturing{false};
std::recursive_mutex& state_mutex = *new std::recursive_mutex;
#define LOCK std::lock_guard<std::recursive_mutex> lock(state_mutex)

// A set of streams, with one bit for each.
using Streams = uint64_t;
constexpr Streams ALL_STREAMS = ~Streams{0};

Streams only(int stream) { return Streams{1} << stream; }

Streams current_stream(int device) { return only(streams[device]); }

// Pinned memory. A freed block is reused at once, unless a queued copy has been recorded on it.

struct Block {
  char* ptr;
  size_t size;
  bool used;
  int events;
};

auto& blocks = *new std::map<char*, Block*>;

Block* containing(const void* p) {
  LOCK;
  auto it = blocks.upper_bound((char*)p);
  if (it == blocks.begin()) return nullptr;
  Block* b = (--it)->second;
  return (char*)p < b->ptr + b->size ? b : nullptr;
}

// As CachingHostAllocatorImpl::record_event: by the storage's context, or by a block's first byte.
Block* record_event(const Tensor& t) {
  LOCK;
  Block* b = containing(t.data_ptr());
  if (t.storage().data_ptr().get_context() == b || t.data_ptr() == b->ptr) return ++b->events, b;
  return ++unrecorded, nullptr;
}

struct Pinned final : Allocator {
  DataPtr allocate(size_t n) override {
    if (!n) return {nullptr, Device(kCPU)};
    LOCK;
    size_t size = 1;
    while (size < n) size *= 2;
    Block* found = nullptr;
    for (auto& [_, b] : blocks)
      if (!b->used && !b->events && b->size == size) found = b;
    if (!found) {
      found = new Block{(char*)aligned_alloc(512, std::max<size_t>(size, 512)), size, false, 0};
      blocks[found->ptr] = found;
      pinned_bytes += size;
    }
    found->used = true;
    return {found->ptr, found,
            [](void* b) {
              LOCK;
              ((Block*)b)->used = false;
            },
            Device(kCPU)};
  }

  void copy_data(void* d, const void* s, size_t n) const override { memcpy(d, s, n); }
} pinned;

// Device memory, aligned as CUDA's is. A header comes before each block.

struct Header {
  size_t size;
  Streams used_on;
  Streams known;  // the stream that allocated it, and those given to record_stream
};

// torch's allocator would hand the block out again, without waiting for a stream it does not know.
void release(void* p) {
  auto* header = (Header*)p;
  unsafe_frees += (header->used_on & ~header->known) != 0;
  device_bytes -= header->size;
  free(p);
}

Header* header_of(const Tensor& t) { return t.storage().data_ptr().cast_context<Header>(&release); }

void record_stream_(Tensor& t, Stream stream) {
  if (Header* header = header_of(t)) header->known |= only(stream.id());
}

struct OnDevice final : Allocator {
  DataPtr allocate(size_t n) override {
    if (!n) return {nullptr, Device(kCUDA, current)};
    char* p = (char*)aligned_alloc(512, (n + 1023) / 512 * 512);
    *(Header*)p = {n, 0, current_stream(current)};
    peak_bytes = std::max<long>(peak_bytes, device_bytes += n);
    return {p + 512, p, &release, Device(kCUDA, current)};
  }

  void copy_data(void* d, const void* s, size_t n) const override { memcpy(d, s, n); }
} on_device;
REGISTER_ALLOCATOR(kCUDA, &on_device)

// Copies wait here until something needs their result.

struct Queued {
  Tensor to, from;
  Storage keep;
  Block* event;
  Streams awaited_by;  // the streams whose later work comes after this copy
  long number = ++last_copy;
};

auto* uploads = new std::vector<Queued>[2];
auto* downloads = new std::vector<Queued>[2];

void finish(std::vector<Queued>& queue, Streams waiting) {
  LOCK;
  c10::InferenceMode guard;
  for (auto& q : std::exchange(queue, {})) {
    if (!(q.awaited_by & waiting)) {
      queue.push_back(q);
      continue;
    }
    q.to.copy_(q.from);
    if (q.event) --q.event->events;
  }
}

void wait_for(int device, Streams waiting) {
  ++waits;
  finish(uploads[device], waiting);
  finish(downloads[device], waiting);
}

void wait_for(int device) { wait_for(device, current_stream(device)); }

// What torch asks of a device.

struct Guard final : c10::impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }

  Device exchangeDevice(Device d) const override {
    auto old = getDevice();
    setDevice(d);
    return old;
  }

  Device getDevice() const override { return {kCUDA, current}; }

  void setDevice(Device d) const override {
    TORCH_CHECK(d.index() < 2, "invalid device ordinal");
    uncheckedSetDevice(d);
  }

  void uncheckedSetDevice(Device d) const noexcept override {
    if (d.has_index()) current = d.index();
  }

  Stream getStream(Device d) const override {
    return Stream(Stream::DEFAULT, d.has_index() ? d : getDevice());
  }

  Stream getDefaultStream(Device d) const override { return getStream(d); }

  Stream exchangeStream(Stream s) const override { return s; }

  DeviceIndex deviceCount() const noexcept override { return 2; }

  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}

  void block(void*, const Stream&) const override {}

  bool queryEvent(void*) const override { return true; }

  void synchronizeStream(const Stream& s) const override { wait_for(s.device_index()); }

  void synchronizeDevice(const DeviceIndex d) const override {
    wait_for(d < 0 ? current : d, ALL_STREAMS);
  }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard)

struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}

  void init() const override {}

  bool hasCUDA() const override { return true; }

  bool isBuilt() const override { return true; }

  bool isAvailable() const override { return true; }

  bool hasPrimaryContext(DeviceIndex) const override { return true; }

  DeviceIndex deviceCount() const override { return 2; }

  DeviceIndex getCurrentDevice() const override { return current; }

  bool isPinnedPtr(const void* p) const override { return containing(p); }

  Allocator* getPinnedMemoryAllocator() const override { return &pinned; }
};

// Kernels.

Tensor host_view(const Tensor& t) {
  auto v = at::from_blob(t.data_ptr(), t.sizes(), t.strides(),
                         TensorOptions(t.scalar_type()).device(kCPU));
  v._set_conj(t.is_conj());
  v._set_neg(t.is_neg());
  return v;
}

Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
  if (!to.numel() || to.is_meta()) return to;
  Tensor d = host_view(to), s = host_view(from);
  for (const Tensor& t : {to, from})
    if (Header* header = header_of(t)) header->used_on |= current_stream(t.device().index());
  if (in_kernel || (to.is_cuda() && from.is_cuda())) {
    finish(uploads[0], current_stream(0));
    finish(uploads[1], current_stream(1));
    d.copy_(s);
    return to;
  }
  if (to.scalar_type() != from.scalar_type()) {
    // As in torch, a blocking copy casts on the host, and any other on the device.
    if (from.is_cuda() == non_blocking) return copy(to, from.to(to.scalar_type()), non_blocking);
    Tensor arrived = to.new_empty(to.sizes(), to.options().dtype(from.scalar_type()));
    return to.copy_(copy(arrived, from, non_blocking));
  }
  LOCK;
  ++transfers;
  transferred_bytes += d.nbytes();
  int device = (to.is_cuda() ? to : from).device().index();
  const Tensor& host = to.is_cuda() ? from : to;
  bool is_pinned = containing(host.data_ptr()) && host.is_non_overlapping_and_dense();
  TORCH_CHECK(!capturing || (non_blocking && is_pinned),
              "graph capture allows only non-blocking copies of pinned memory");
  Streams stream = current_stream(device);
  bool is_on_side_stream = streams[device] != 0;
  if (non_blocking && to.is_cuda() && (is_pinned || is_on_side_stream)) {
    // The driver stages pageable memory at once, so only its arrival is late.
    uploads[device].push_back({d, is_pinned ? s : s.clone(), to.storage(),
                               is_pinned ? record_event(host) : nullptr, stream});
    if (is_on_side_stream && d.is_contiguous()) memset(d.data_ptr(), 0xA5, d.nbytes());
  } else if (non_blocking && is_pinned) {
    finish(uploads[device], stream);
    downloads[device].push_back({d, s.clone(), {}, record_event(host), stream});
    memset(d.data_ptr(), 0xA5, d.nbytes());  // so that an early read shows
  } else {
    if (!non_blocking || to.is_cpu()) wait_for(device);
    d.copy_(s);
  }
  return to;
}

Tensor empty(IntArrayRef size, std::optional<ScalarType> t, std::optional<Layout>,
             std::optional<Device> d, std::optional<bool> pin, std::optional<MemoryFormat> f) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::OptionalDeviceGuard g(d);
  return at::detail::empty_generic(size, &on_device, c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                   c10::dtype_or_default(t), f);
}

Tensor empty_strided_(IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> t,
                      std::optional<Layout>, std::optional<Device> d, std::optional<bool>) {
  c10::OptionalDeviceGuard g(d);
  return at::detail::empty_strided_generic(size, stride, &on_device,
                                           c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                           c10::dtype_or_default(t));
}

const Tensor& resize(const Tensor& t, IntArrayRef size, std::optional<MemoryFormat>) {
  if (t.sizes() == size) return t;
  c10::DeviceGuard g(t.device());
  t.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  size_t need = (t.numel() + t.storage_offset()) * t.itemsize(), had = t.storage().nbytes();
  if (need > had) {
    auto fresh = on_device.allocate(need);
    if (had) memcpy(fresh.get(), t.storage().data(), had);
    t.storage().set_data_ptr_noswap(std::move(fresh));
    t.storage().set_nbytes(need);
  }
  return t;
}

Tensor copy_and_resize(const Tensor& from, const Tensor& to) {
  Tensor out = to;
  resize(out, from.sizes(), {});
  return copy(out, from, false);
}

void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& name = op.schema().name();
  std::vector<Tensor> all;
  for (auto& v : torch::jit::last(stack, op.schema().arguments().size())) {
    if (v.isTensor())
      all.push_back(v.toTensor());
    else if (v.isTensorList())
      for (auto& t : v.toTensorVector()) all.push_back(t);
    else if (v.isGenerator()) {
      TORCH_CHECK(false, "Expected a 'cuda' device type for generator but found 'cpu'");
    } else if (v.isOptionalTensorList() && all[0].is_cpu())
      TORCH_CHECK(false,
                  "indices should be either on cpu or on the same device as the indexed tensor");
  }
  std::optional<Device> seen;
  for (auto& t : all)
    if (t.defined() && !(t.is_cpu() && !t.dim())) {
      TORCH_CHECK(!seen || *seen == t.device(),
                  "Expected all tensors to be on the same device, but found ", *seen, " and ",
                  t.device(), " in ", name);
      seen = t.device();
    }
  bool reads_result =
      name == "aten::_local_scalar_dense" || name == "aten::nonzero" || name == "aten::equal";
  if (seen && seen->is_cuda() && reads_result) wait_for(seen->index());

  struct Inside {
    Inside() { ++in_kernel; }

    ~Inside() { --in_kernel; }
  } inside;

  at::native::cpu_fallback(op, stack);
}

Tensor view_(const Tensor& t, IntArrayRef s) { return at::native::view(t, s); }

Tensor as_strided_(const Tensor& t, IntArrayRef s, IntArrayRef st, std::optional<int64_t> o) {
  return at::native::as_strided_tensorimpl(t, s, st, o);
}

Tensor& set_at(Tensor& t, Storage s, int64_t o, IntArrayRef size, IntArrayRef stride) {
  return at::native::set_storage_cpu_(t, s, o, size, stride);
}
}  // namespace

namespace at {
REGISTER_CUDA_HOOKS(CUDAHooks);
}

#define BOXED(name) m.impl(name, torch::CppFunction::makeFromBoxedFunction<&fallback>())

TORCH_LIBRARY_IMPL(_, CUDA, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>());
}

TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  m.impl("empty.memory_format", &::empty);
  m.impl("empty_strided", &empty_strided_);
  m.impl("copy_", &::copy);
  m.impl("_copy_from_and_resize", &copy_and_resize);
  m.impl("resize_", &::resize);
  m.impl("view", &view_);
  m.impl("as_strided", &as_strided_);
  m.impl("_reshape_alias", &at::native::_reshape_alias);
  m.impl("unfold", &at::native::unfold);
  m.impl("view_as_real", &at::native::view_as_real);
  m.impl("view_as_complex", &at::native::view_as_complex);
  m.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, Storage)>(&at::native::set_));
  m.impl("set_.source_Storage_storage_offset", &set_at);
  m.impl("set_.source_Tensor", &at::native::set_tensor_);
  m.impl("record_stream", &record_stream_);
  BOXED("cat");
  BOXED("index.Tensor");
}

// For plugin.py.
extern "C" {
void sim_wait(int d, int stream) { wait_for(d, stream < 0 ? ALL_STREAMS : only(stream)); }

int sim_stream(int d) { return streams[d]; }

void sim_set_stream(int d, int stream) { streams[d] = stream; }

// Puts the later work of `waiting` after the copies that `stream` had queued, up to `number`.
void sim_wait_event(int d, int waiting, int stream, long number) {
  LOCK;
  for (auto* queue : {&uploads[d], &downloads[d]})
    for (auto& q : *queue)
      if (q.awaited_by & only(stream) && q.number <= number) q.awaited_by |= only(waiting);
}

long sim_last_copy() { return last_copy; }

int sim_device() { return current; }

void sim_set_device(int d) { current = d; }

void sim_set_capturing(int on) { capturing = on; }

void sim_reset_peak() { peak_bytes = device_bytes.load(); }

long sim_count(int i) {
  std::atomic<long>* counters[] = {&device_bytes, &pinned_bytes, &waits, &transfers, &unrecorded,
                                   &transferred_bytes, &peak_bytes, &unsafe_frees};
  return *counters[i];
}
}
