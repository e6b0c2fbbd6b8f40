// Every CUDA operator: it checks CUDA's rules, and then runs the CPU's kernel on the same memory.
#include "runtime.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace pretend {

using at::Tensor;
using c10::DispatchKey, c10::DispatchKeySet, c10::IValue, c10::OperatorHandle, c10::Storage, c10::TensorImpl;
using torch::jit::Stack;

IValue map_leaves(const IValue& value, const std::function<IValue(const IValue&)>& change) {
  if (!value.isList()) return change(value);
  c10::impl::GenericList changed(value.toList().elementType());
  for (const IValue& item : value.toListRef()) changed.push_back(map_leaves(item, change));
  return changed;
}

std::vector<Tensor> tensors_in(c10::ArrayRef<IValue> values) {
  std::vector<Tensor> found;
  for (const IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) found.push_back(value.toTensor());
    if (value.isList()) std::ranges::copy(tensors_in(value.toListRef()), std::back_inserter(found));
  }
  return found;
}

bool is_written(const c10::Argument& argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

Tensor on_storage(Storage storage, DispatchKeySet keys, const Tensor& like) {
  auto tensor = at::detail::make_tensor<TensorImpl>(TensorImpl::VIEW, std::move(storage), keys, like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// Takes one call's arguments to the host, and its results back. Views stay views.
class Crossing {
 public:
  explicit Crossing(Stack& stack) {
    for (IValue& argument : stack) argument = map_leaves(argument, [&](const IValue& leaf) { return to_host(leaf); });
  }

  void bring_back(Stack& results) {
    for (auto& [host, device] : storages_) {
      if (host.data() != device.data()) adopt(host, device);  // The kernel has resized it.
    }
    for (auto& [host, device] : tensors_) {
      if (host.is_same(device)) continue;
      TensorImpl* own = device.unsafeGetTensorImpl();
      if (Storage storage = to_device(host.storage()); !storage.is_alias_of(device.storage())) {
        own->set_storage_keep_dtype(storage);
      }
      if (host.sizes() != own->sizes() || host.strides() != own->strides() ||
          host.storage_offset() != own->storage_offset()) {
        own->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
      }
    }
    for (IValue& result : results) result = map_leaves(result, [&](const IValue& leaf) { return to_device(leaf); });
  }

 private:
  IValue to_host(const IValue& value) {
    if (value.isStorage()) return to_host(value.toStorage());
    if (value.isDevice() && value.toDevice().is_cuda()) {
      device_ = Guard::indexed(value.toDevice());
      return Device(c10::kCPU);
    }
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    const Tensor& tensor = value.toTensor();
    if (tensor.is_cpu()) return tensors_.emplace_back(tensor, tensor).first;
    device_ = tensor.device();
    // Without the keys of autograd, it would be an inference tensor, to which gloo's threads could not write.
    DispatchKeySet keys{DispatchKey::CPU, DispatchKey::ADInplaceOrView, DispatchKey::AutogradCPU};
    return tensors_.emplace_back(on_storage(to_host(tensor.storage()), keys, tensor), tensor).first;
  }

  Storage to_host(const Storage& storage) {
    for (auto& [host, device] : storages_) {
      if (device.is_alias_of(storage)) return host;
    }
    return storages_.emplace_back(seen_from_host(storage), storage).first;
  }

  IValue to_device(const IValue& value) {
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    const Tensor& tensor = value.toTensor();
    for (auto& [host, device] : tensors_) {
      if (host.is_same(tensor)) return device;
    }
    for (auto& [host, device] : tensors_) {
      if (host.is_alias_of(tensor)) return on_storage(device.storage(), device.key_set(), tensor);
    }
    // Built as torch builds a new tensor, so that inference mode marks it.
    Storage storage = to_device(tensor.storage());
    auto keys = TensorImpl(Storage(storage), DispatchKeySet(DispatchKey::CUDA), tensor.dtype()).key_set();
    return on_storage(storage, keys, tensor);
  }

  Storage to_device(const Storage& storage) {
    for (auto& [host, device] : storages_) {
      if (host.is_alias_of(storage)) return device;
    }
    adopt(storage, storages_.emplace_back(storage, empty_storage(device_)).second);
    return storages_.back().second;
  }

  Device device_ = current_device();
  std::vector<std::pair<Tensor, Tensor>> tensors_;
  std::vector<std::pair<Storage, Storage>> storages_;
};

// CUDA's rules.

void check_devices(const OperatorHandle& op, const Stack& stack) {
  const std::string& name = op.schema().name();
  std::optional<Device> common;
  for (size_t place = 0; place < stack.size(); ++place) {
    const c10::Argument& argument = op.schema().arguments()[place];
    for (const Tensor& tensor : tensors_in(stack[place])) {
      bool is_number = tensor.dim() == 0 && stack[place].isTensor() && !is_written(argument);
      bool is_index = argument.name() == "indices" && stack[place].isList();
      if (is_index && (tensor.scalar_type() == at::kBool || (tensor.is_cpu() && tensor.dim()))) wait_for_device(name);
      if (tensor.is_cpu() && (is_number || is_index)) continue;
      common = common.value_or(tensor.device());
      TORCH_CHECK(tensor.device() == *common && common->is_cuda(), "Expected all tensors to be on the same device, but ",
                  name, " got `", argument.name(), "` on ", tensor.device(), " beside a tensor on another device");
    }
  }
}

void check_rules(const OperatorHandle& op, Stack& stack) {
  const std::string& name = op.schema().name();
  if (name == "aten::copy_") {
    bool crosses = stack[0].toTensor().is_cpu() || stack[1].toTensor().is_cpu();
    if (crosses && !stack[2].toBool()) wait_for_device("a copy to or from the host");
    return;
  }
  check_devices(op, stack);
  bool reads_values = op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
  if (reads_values && name != "aten::index") wait_for_device(name);
  if (auto place = op.schema().argumentIndexWithName("generator")) {
    TORCH_CHECK(stack[*place].isNone(), "Expected a 'cuda' device type for generator but found 'cpu'");
    stack[*place] = generator;
  }
}

bool launches_a_kernel(const OperatorHandle& op) {
  const auto& results = op.schema().returns();
  bool is_view = !results.empty() && results[0].alias_info() && !is_written(results[0]);
  return !is_view && !op.hasTag(at::Tag::inplace_view) && !op.schema().name().starts_with("aten::empty");
}

void run_on_host(const OperatorHandle& op, Stack& stack) {
  c10::impl::ExcludeDispatchKeyGuard only_the_kernel(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                                     c10::autocast_dispatch_keyset);
  op.callBoxed(stack);
}

// Graphs. As on a GPU, a capture changes no tensor, and a replay uses the captured addresses and numbers.

struct Call {
  OperatorHandle op;
  Stack arguments, results;
};
std::vector<std::vector<Call>> graphs;
std::vector<std::pair<Tensor, Tensor>> values_before_capture;
bool is_capturing = false;

Stack by_addresses(Stack stack) {
  for (IValue& value : stack) {
    value = map_leaves(value, [](const IValue& leaf) -> IValue {
      if (!leaf.isTensor() || !leaf.toTensor().defined()) return leaf;
      const Tensor& tensor = leaf.toTensor();
      Storage storage = by_address(tensor.storage());
      return storage.is_alias_of(tensor.storage()) ? tensor : on_storage(storage, tensor.key_set(), tensor);
    });
  }
  return stack;
}

void capture(const OperatorHandle& op, Stack& stack) {
  for (size_t place = 0; place < stack.size(); ++place) {
    if (!is_written(op.schema().arguments()[place])) continue;
    for (const Tensor& tensor : tensors_in(stack[place])) values_before_capture.emplace_back(tensor, tensor.clone());
  }
  Stack arguments = stack;
  run_on_host(op, stack);
  graphs.back().push_back({op, by_addresses(arguments), by_addresses(stack)});
}

int64_t begin_capture() {
  is_capturing = true;
  graphs.emplace_back();
  return graphs.size() - 1;
}

void end_capture() {
  is_capturing = false;
  for (; !values_before_capture.empty(); values_before_capture.pop_back()) {
    auto& [tensor, before] = values_before_capture.back();
    if (tensor.sizes() == before.sizes()) tensor.copy_(before);
  }
}

void replay(int64_t graph) {
  counts.launches += 1;
  counts.replayed += graphs[graph].size();
  for (const Call& call : graphs[graph]) {
    Stack stack = call.arguments;
    run_on_host(call.op, stack);
    auto captured = tensors_in(call.results), fresh = tensors_in(stack);
    for (size_t place = 0; place < fresh.size(); ++place) captured[place].copy_(fresh[place]);
  }
}

// The kernels. torch calls them with exactly the operator's arguments on the stack.

void run_operator(const OperatorHandle& op, Stack* stack) {
  check_rules(op, *stack);
  Crossing crossing(*stack);
  bool launches = launches_a_kernel(op);
  counts.launches += launches && !is_capturing;
  launches && is_capturing ? capture(op, *stack) : run_on_host(op, *stack);
  crossing.bring_back(*stack);
}

// The group has gloo as its backend for CUDA and none for the CPU, so torch itself refuses a tensor on the host.
void run_collective(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  keys = keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
  if (!keys.has(DispatchKey::CUDA)) return op.redispatchBoxed(keys, stack);
  for (const Tensor& tensor : tensors_in(*stack)) {
    TORCH_CHECK(tensor.device() == Device(c10::kCUDA, own_index), "NCCL takes only tensors on this rank's own GPU, but ",
                op.schema().name(), " got one on ", tensor.device());
  }
  Crossing crossing(*stack);
  op.redispatchBoxed(keys, stack);
  crossing.bring_back(*stack);
}

bool needs_replacing(const OperatorHandle& op) {
  const std::string& name = op.schema().name();
  // These have one kernel for all devices, which would choose CUDA's code by itself.
  if (name == "aten::copy_" || name.starts_with("aten::_foreach") || name.starts_with("aten::convolution")) return true;
  bool is_only_for_cpus = name.find("_for_cpu") != name.npos || name.find("mkldnn") != name.npos;
  bool has_kernel = op.hasKernelForDispatchKey(DispatchKey::CPU) || op.hasKernelForDispatchKey(DispatchKey::CUDA);
  return name.starts_with("aten::") && has_kernel && !is_only_for_cpus;
}

void switch_on(int64_t devices, int64_t own, at::Generator devices_generator) {
  device_count = devices, own_index = own, generator = devices_generator;
  replace_runtime();
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;  // torch warns that kernels are being replaced.
  c10::WarningUtils::WarningHandlerGuard silenced(&silence);
  auto& dispatcher = c10::Dispatcher::singleton();
  auto replace = [&](const c10::OperatorName& name, DispatchKey key, c10::KernelFunction kernel) {
    // The handle is never freed, because that would undo the registration.
    new auto(dispatcher.registerImpl(name, key, kernel, std::nullopt, nullptr, "the pretend GPU"));
  };
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (name.name.starts_with("c10d::")) {
      replace(name, DispatchKey::BackendSelect, c10::KernelFunction::makeFromBoxedFunction<run_collective>());
    } else if (op && needs_replacing(*op)) {
      replace(name, DispatchKey::CUDA, c10::KernelFunction::makeFromBoxedFunction<run_operator>());
    }
  }
}

void wait_for_device(const std::string& why) {
  TORCH_CHECK(!is_capturing, "CUDA error: operation not permitted when stream is capturing: ", why);
  counts.waits += 1;
}

TORCH_LIBRARY(pretend, library) {
  library.def("switch_on", switch_on);
  library.def("resize_storage", resize_storage);
  library.def("begin_capture", begin_capture);
  library.def("end_capture", end_capture);
  library.def("replay", replay);
  library.def("empty_cache", [] { cached_memory.clear(); });
  library.def("is_capturing", [] { return is_capturing; });
  library.def("reset_peak", [] { counts.peak_bytes = counts.allocated_bytes.load(); });
  library.def("counts", [] {
    return std::vector<int64_t>{counts.launches, counts.waits, counts.replayed, counts.allocated_bytes, counts.peak_bytes};
  });
}

}  // namespace pretend
