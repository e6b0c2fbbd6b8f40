// What torch asks of CUDA's runtime: memory, the current device, streams and events.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/Storage.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include <atomic>
#include <cstring>
#include <map>

namespace pretend {

using c10::DataPtr, c10::Device, c10::DeviceIndex, c10::Stream;

struct Counts {
  std::atomic<int64_t> launches, waits, replayed, allocated_bytes, peak_bytes;
};
Counts counts;

thread_local DeviceIndex current_index = 0;
DeviceIndex device_count = 1;
// The GPU of this rank, and so the only one whose tensors its collectives take.
DeviceIndex own_index = 0;
at::Generator generator;

Device current_device() { return {c10::kCUDA, current_index}; }

// The host waits for the device. That is counted, and is an error while a graph is being captured.
void wait_for_device(const std::string& why);

// Like torch's allocator, this keeps freed memory for the next request of its size. Here that matters only to graphs.
std::multimap<size_t, std::shared_ptr<DataPtr>> cached_memory;

// One allocation, counted for as long as it lives. A graph that still has its address then finds NaN there.
struct Block {
  Block(DataPtr data, size_t bytes) : Block(std::make_shared<DataPtr>(std::move(data)), bytes) {}
  Block(std::shared_ptr<DataPtr> memory, size_t bytes) : memory(std::move(memory)), bytes(bytes) {
    counts.peak_bytes = std::max<int64_t>(counts.peak_bytes, counts.allocated_bytes += bytes);
  }
  ~Block() {
    counts.allocated_bytes -= bytes;
    if (!bytes || memory.use_count() == 1) return;
    std::memset(memory->get(), 0xFF, bytes);
    if (bytes >= 1 << 20) cached_memory.emplace(bytes, memory);
  }
  std::shared_ptr<DataPtr> memory;
  size_t bytes;
};
using SharedBlock = std::shared_ptr<Block>;

void release(void* block) { delete static_cast<SharedBlock*>(block); }

DataPtr share(const SharedBlock& block, Device device) {
  return {block->memory->get(), new SharedBlock(block), release, device};
}

struct DeviceAllocator : c10::Allocator {
  DataPtr allocate(size_t bytes) override { return allocate_on(current_device(), bytes); }
  DataPtr allocate_on(Device device, size_t bytes) {
    if (auto cached = cached_memory.extract(bytes)) return share(std::make_shared<Block>(cached.mapped(), bytes), device);
    return share(std::make_shared<Block>(c10::GetCPUAllocator()->allocate(bytes), bytes), device);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} allocator;

// Work runs at once, so a stream is only a name and an event has always happened.
struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  static inline thread_local std::array<c10::StreamId, 8> current_streams{};
  static inline std::atomic<c10::StreamId> last_stream{0};

  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return current_device(); }
  void uncheckedSetDevice(Device device) const noexcept override { current_index = device.index(); }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  static Device indexed(Device device) { return device.has_index() ? device : current_device(); }
  Stream getDefaultStream(Device device) const override { return Stream(Stream::DEFAULT, indexed(device)); }
  Stream getNewStream(Device device, int) const override {
    return Stream(Stream::UNSAFE, indexed(device), ++last_stream);
  }
  Stream getStream(Device device) const noexcept override {
    return Stream(Stream::UNSAFE, indexed(device), current_streams[indexed(device).index()]);
  }
  Stream exchangeStream(Stream stream) const noexcept override {
    return Stream(Stream::UNSAFE, stream.device(), std::exchange(current_streams[stream.device_index()], stream.id()));
  }

  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  double elapsedTime(void*, void*, const DeviceIndex) const override { return 1; }
  void synchronizeEvent(void*) const override { wait_for_device("an event's synchronize"); }
  void synchronizeStream(const Stream&) const override { wait_for_device("a stream's synchronize"); }
  void synchronizeDevice(const DeviceIndex) const override { wait_for_device("synchronize"); }
} guard;

struct Hooks : at::CUDAHooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  void init() const override {}
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex getCurrentDevice() const override { return current_index; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
};

c10::Storage empty_storage(Device device) {
  return {c10::Storage::use_byte_size_t(), 0, allocator.allocate_on(device, 0), &allocator, true};
}

// A second storage on the same bytes, which last until both are gone.
c10::Storage seen_from_host(const c10::Storage& on_device) {
  auto* block = on_device.data_ptr().cast_context<SharedBlock>(release);
  TORCH_CHECK(block, "This CUDA tensor is not the pretend GPU's.");
  return {c10::Storage::use_byte_size_t(), on_device.nbytes(), share(*block, c10::kCPU), c10::GetCPUAllocator(), true};
}

// The same bytes as a graph knows them: by their address, which does not keep them allocated.
c10::Storage by_address(const c10::Storage& on_host) {
  auto* block = on_host.data_ptr().cast_context<SharedBlock>(release);
  if (!block) return on_host;
  DataPtr address = share(std::make_shared<Block>((*block)->memory, 0), c10::kCPU);
  return {c10::Storage::use_byte_size_t(), on_host.nbytes(), std::move(address), c10::GetCPUAllocator(), true};
}

// Make the bytes that a CPU kernel has allocated those of `on_device`.
void adopt(const c10::Storage& on_host, const c10::Storage& on_device) {
  auto block = std::make_shared<Block>(on_host.set_data_ptr({}), on_host.nbytes());
  on_host.set_data_ptr_noswap(share(block, c10::kCPU));
  on_device.set_data_ptr_noswap(share(block, on_device.device()));
  on_device.set_nbytes(on_host.nbytes());
}

void resize_storage(c10::Storage storage, int64_t bytes) {
  DataPtr data = allocator.allocate_on(storage.device(), bytes);
  std::memcpy(data.get(), storage.data(), std::min<size_t>(bytes, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(bytes);
}

void replace_runtime() {
  c10::SetAllocator(c10::kCUDA, &allocator, UINT8_MAX);
  c10::impl::DeviceGuardImplRegistrar(c10::kCUDA, &guard);
  // torch looked its hooks up for good when it was imported, so ours are built in their place.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks();
  // In a CUDA build, DDP would time itself with real events.
  auto cpu_timer = [](Device device) { return c10d::TimerRegistry()->Create(c10::kCPU, device); };
  c10d::TimerRegistry()->Register(c10::kCUDA, cpu_timer, c10::REGISTRY_PREFERRED);
}

}  // namespace pretend
